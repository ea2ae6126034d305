package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/hashicorp/yamux"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

func TestHundredStreams(t *testing.T) {
	const streamCount = 100
	testbed.Run(t, testbed.Variant, func(t *testing.T, n *testbed.Network) {
		config := yamux.DefaultConfig()
		config.ConnectionWriteTimeout, config.LogOutput = testbed.Patience, io.Discard
		clientConn, serverConn := n.Pair(t)
		server, err := yamux.Server(serverConn, config)
		require.NoError(t, err)
		defer server.Close()
		client, err := yamux.Client(clientConn, config)
		require.NoError(t, err)
		defer client.Close()
		go echoStreams(server)

		streams := make([]net.Conn, streamCount)
		for i := range streams {
			streams[i], err = client.Open()
			require.NoError(t, err)
		}
		testbed.All(t, streamCount, func(i int) error {
			data := testbed.Bytes(uint64(i), n.Scale(4001*i+1))
			written := testbed.Go(func() error {
				_, err := streams[i].Write(data)
				return errors.Join(err, streams[i].Close())
			})
			got, err := io.ReadAll(streams[i])
			if err == nil && !bytes.Equal(data, got) {
				err = fmt.Errorf("stream %d: %d bytes came back for %d, or changed ones", i, len(got), len(data))
			}
			return errors.Join(err, <-written)
		})

		require.NoError(t, client.Close())
		testbed.Await(t, server.CloseChan())
	})
}
