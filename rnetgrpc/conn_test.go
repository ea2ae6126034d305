//go:build linux

package rnetgrpc

import (
	"bytes"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

// countingPool knows how many of its buffers were taken, and how many are out.
type countingPool struct{ taken, out int }

func (p *countingPool) Get(size int) *[]byte {
	p.taken++
	p.out++
	return new(make([]byte, size))
}

func (p *countingPool) Put(*[]byte) { p.out-- }

func onPaths(t *testing.T, body func(t *testing.T, reader *readyConn, writer net.Conn)) {
	testbed.Run(t, testbed.Kernel|testbed.Variant, func(t *testing.T, n *testbed.Network) {
		client, server := n.Pair(t)
		reader, ok := adapt(server, time.Minute).(*readyConn)
		require.True(t, ok, "%T was not adapted", server)
		body(t, reader, client)
	})
}

func TestReadOnReadyGivesTheStream(t *testing.T) {
	onPaths(t, func(t *testing.T, reader *readyConn, writer net.Conn) {
		want := testbed.Bytes(1, 600_000)
		written := testbed.Go(func() error {
			defer writer.Close()
			_, err := writer.Write(want)
			return err
		})
		var got bytes.Buffer
		var pool countingPool
		for i := 0; ; i++ {
			size := []int{1, 9, 32 << 10, 5000, 256 << 10}[i%5]
			buffer, n, err := reader.ReadOnReady(size, &pool)
			if err != nil {
				require.Equal(t, io.EOF, err)
				assert.Nil(t, buffer)
				break
			}
			require.Positive(t, n)
			got.Write((*buffer)[:n])
			pool.Put(buffer)
			_, _ = io.CopyN(&got, reader, 7) // the two ways mix
		}
		require.NoError(t, <-written)
		assert.True(t, bytes.Equal(want, got.Bytes()))
		assert.Zero(t, pool.out)
	})
}

func TestReadOnReadyWaitsWithoutABuffer(t *testing.T) {
	onPaths(t, func(t *testing.T, reader *readyConn, _ net.Conn) {
		var pool countingPool
		read := func() error {
			_, _, err := reader.ReadOnReady(100, &pool)
			return err
		}
		require.NoError(t, reader.SetReadDeadline(time.Now().Add(5*time.Millisecond)))
		require.ErrorIs(t, read(), os.ErrDeadlineExceeded)
		require.NoError(t, reader.SetReadDeadline(time.Time{}))
		ended := testbed.Go(read)
		require.NoError(t, reader.Close())
		require.ErrorIs(t, testbed.Await(t, ended), net.ErrClosed)
		assert.Zero(t, pool.taken)
	})
}

func TestOtherConnectionsAreLeftToGRPC(t *testing.T) {
	tcp, _ := testbed.KernelTCP(t).Pair(t)
	assert.Same(t, tcp, adapt(tcp, time.Minute))
	_, path := testbed.Named(t, "shm").Pair(t)
	wrapped := &struct{ net.Conn }{path} // a loan would bypass its Read
	assert.Same(t, wrapped, adapt(wrapped, time.Minute))
}
