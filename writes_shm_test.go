//go:build linux

package rnet_test

import (
	"bytes"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// connectTied returns a connection on shm that has a TCP socket beneath it.
func connectTied(t *testing.T) (client, server net.Conn) {
	client, server = connectOver(t, rnet.SHM, rnet.TCP)
	require.Equal(t, rnet.SHM, rnet.TransportOf(client))
	return client, server
}

func TestShortWritesDoNotCutIntoALongOne(t *testing.T) {
	const long, count = 96 << 10, 400
	client, server := connectTied(t)
	var done atomic.Bool
	var writers sync.WaitGroup
	writers.Go(func() {
		defer done.Store(true)
		for message := range count {
			assert.NoError(t, errOf(client.Write([]byte("s"))))
			assert.NoError(t, errOf(client.Write(bytes.Repeat([]byte{byte(message % 100)}, long))))
		}
	})
	writers.Go(func() {
		for !done.Load() && assert.NoError(t, errOf(client.Write([]byte("s")))) {
		}
	})
	go func() {
		writers.Wait()
		_ = client.Close()
	}()
	got, err := io.ReadAll(server)
	require.NoError(t, err)
	for message := range count {
		var whole bool
		got, whole = bytes.CutPrefix(bytes.TrimLeft(got, "s"), bytes.Repeat([]byte{byte(message % 100)}, long))
		require.True(t, whole, "message %d", message)
	}
}

func TestShortWriteWaitsForTheWriterWhoseTurnItIs(t *testing.T) {
	client, server := connectTied(t)
	socket, _ := client.(syscall.Conn)
	raw, err := socket.SyscallConn()
	require.NoError(t, err)
	got := make([]byte, 2)
	for range 1000 { // until the path carries them
		require.NoError(t, errOf(client.Write(got)))
		require.NoError(t, errOf(io.ReadFull(server, got)))
	}
	var written <-chan error
	require.NoError(t, raw.Write(func(fd uintptr) bool {
		written = testbed.Go(func() error { return errOf(client.Write([]byte("b"))) })
		time.Sleep(10 * time.Millisecond) // lets it block, and the test holds if it has not
		return assert.NoError(t, errOf(syscall.Write(int(fd), []byte("a"))))
	}))
	require.NoError(t, testbed.Await(t, written))
	require.NoError(t, errOf(io.ReadFull(server, got)))
	require.Equal(t, "ab", string(got))
}
