//go:build linux

package conformance

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// kernelPair returns sockets that take about 128 KiB before a write blocks.
func kernelPair(t *testing.T) (near, far *net.TCPConn) {
	t.Helper()
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer ln.Close()
	near, err = net.DialTCP("tcp", nil, ln.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	t.Cleanup(func() { _ = near.Close() })
	far, err = ln.AcceptTCP()
	require.NoError(t, err)
	t.Cleanup(func() { _ = far.Close() })
	require.NoError(t, near.SetWriteBuffer(32<<10))
	return near, far
}

func copiesPassThroughEveryKind(t *testing.T, n *testbed.Network) {
	data := testbed.Bytes(9, n.Scale(2<<20)+1)
	a, b := pair(t, n)
	c, d := pair(t, n)
	e, f := pair(t, n)
	near, far := kernelPair(t)
	from, to := fileOf(t, append(data[:len(data):len(data)], "past the limit"...)), fileOf(t, nil)
	var copies []<-chan error
	for _, hop := range []struct {
		w io.Writer
		r io.Reader
	}{{a, io.LimitReader(from, int64(len(data)))}, {c, b}, {near, d}, {e, far}, {to, f}} {
		copies = append(copies, testbed.Go(func() error {
			count, err := io.Copy(hop.w, hop.r)
			assert.EqualValues(t, len(data), count)
			if conn, ok := hop.w.(rnet.Conn); ok {
				return errors.Join(err, conn.CloseWrite())
			}
			return err
		}))
	}
	for _, copied := range copies {
		require.NoError(t, testbed.Await(t, copied))
	}
	expectAll(t, io.NewSectionReader(to, 0, 1<<30), data)
	expectAll(t, from, []byte("past the limit"))
}

func copyToASocketResumesAfterADeadline(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	near, far := kernelPair(t)
	data := testbed.Bytes(10, 1<<20)
	written := testbed.Go(func() error { return errors.Join(write(client, data), client.CloseWrite()) })
	require.NoError(t, near.SetWriteDeadline(time.Now().Add(moment)))
	first, err := server.WriteTo(near)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, near.Close())
	expectAll(t, far, data[:first])
	expectAll(t, server, data[first:])
	require.NoError(t, testbed.Await(t, written))
}

func waitingCopiesHoldUpNoOtherCall(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	near, far := kernelPair(t)
	data := testbed.Bytes(11, 100_000)
	in := block(t, func() error { return errOf(client.ReadFrom(far)) })
	require.NoError(t, write(near, data))
	require.NoError(t, errOf(io.ReadFull(server, make([]byte, len(data)))))
	out, err := rnet.Lending(client).Borrow()
	require.NoError(t, err)
	send(t, near, "copied")
	expect(t, server, "copied")
	require.NoError(t, errOf(out.Commit(copy(out.Bytes, "lent"))))
	expect(t, server, "lent")
	require.NoError(t, far.Close())
	requireOpError(t, testbed.Await(t, in), "readfrom", net.ErrClosed)

	full, _ := kernelPair(t)
	fill(t, full)
	stuck := block(t, func() error { return errOf(server.WriteTo(full)) })
	written := testbed.Go(func() error { return write(client, make([]byte, 2<<20)) })
	lent, err := rnet.Lending(server).Peek()
	require.NoError(t, err)
	require.NoError(t, lent.Release(0))
	_ = server.Close()
	require.NoError(t, full.Close())
	requireOpError(t, testbed.Await(t, stuck), "writeto", net.ErrClosed, rnet.ErrBorrowed)
	_ = testbed.Await(t, written)
}
