//go:build linux

package conformance

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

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

// briskPair is kernelPair with room enough that bulk does not wait for delayed ACKs.
func briskPair(t *testing.T) (near, far *net.TCPConn) {
	t.Helper()
	near, far = kernelPair(t)
	require.NoError(t, near.SetWriteBuffer(200<<10))
	return near, far
}

func copiesPassThroughEveryKind(t *testing.T, n *testbed.Network) {
	data := testbed.Bytes(9, n.Scale(2<<20)+1)
	a, b := pair(t, n)
	c, d := pair(t, n)
	e, f := pair(t, n)
	near, far := briskPair(t)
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

// resumed repeats a copy under short deadlines, until it ends without one.
func resumed(setDeadline func(time.Time) error, copier func() (int64, error)) (total int64, err error) {
	for patience := 20 * time.Microsecond; ; patience += 5 * time.Microsecond {
		if err := setDeadline(time.Now().Add(patience)); err != nil {
			return total, err
		}
		n, err := copier()
		if total += n; !errors.Is(err, os.ErrDeadlineExceeded) {
			return total, errors.Join(err, setDeadline(never))
		}
	}
}

// ownPair passes over a dial that a forced fault has left to the kernel, whose copy
// drops what it has read when a deadline ends its write.
func ownPair(t *testing.T, n *testbed.Network) (client, server rnet.Conn) {
	for {
		client, server = pair(t, n)
		if _, own := rnet.StatsOf(server); own || !n.Is(testbed.Anchored) || !n.Is(testbed.Variant) {
			return client, server
		}
	}
}

func copiesResumeAfterManyDeadlines(t *testing.T, n *testbed.Network) {
	data := testbed.Bytes(12, n.Scale(2<<20)+1)
	a, b := ownPair(t, n)
	c, d := ownPair(t, n)
	e, f := pair(t, n)
	near, far := briskPair(t)
	require.NoError(t, errors.Join(d.SetReadBuffer(20_000), c.SetWriteBuffer(1)))
	from, to := fileOf(t, data), fileOf(t, nil)
	hops := []struct {
		w           io.Writer
		r           io.Reader
		setDeadline func(time.Time) error
	}{{a, from, a.SetWriteDeadline}, {c, b, c.SetWriteDeadline}, {near, d, near.SetWriteDeadline}, {e, far, far.SetReadDeadline}, {to, f, f.SetReadDeadline}}
	testbed.All(t, len(hops), func(i int) error {
		count, err := resumed(hops[i].setDeadline, func() (int64, error) { return io.Copy(hops[i].w, hops[i].r) })
		assert.EqualValues(t, len(data), count, "hop %d", i)
		if conn, ok := hops[i].w.(rnet.Conn); ok {
			return errors.Join(err, conn.CloseWrite())
		}
		return err
	})
	expectAll(t, io.NewSectionReader(to, 0, 1<<30), data)
}

func copiesGoOnAfterFile(t *testing.T, n *testbed.Network) {
	data := testbed.Bytes(13, 8<<20)
	for end := range 2 {
		client, server := pair(t, n)
		warm(t, n, client, server)
		near, far := briskPair(t)
		from := fileOf(t, data)
		in := testbed.Go(func() error { return errOf(client.ReadFrom(from)) })
		out := testbed.Go(func() error { return errors.Join(errOf(server.WriteTo(near)), near.CloseWrite()) })
		expect(t, far, string(data[:1<<20]))
		takeFile(t, []net.Conn{client, server}[end])
		expect(t, far, string(data[1<<20:]))
		require.NoError(t, errors.Join(testbed.Await(t, in), client.CloseWrite()))
		expectEOF(t, far)
		require.NoError(t, testbed.Await(t, out))
	}
}

func copyToAFullFileKeepsTheRest(t *testing.T, n *testbed.Network) {
	fd, err := unix.MemfdCreate("full", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	require.NoError(t, err)
	file := os.NewFile(uintptr(fd), "full")
	defer file.Close()
	require.NoError(t, file.Truncate(300_000))
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_GROW)
	require.NoError(t, err)

	client, server := pair(t, n)
	data := testbed.Bytes(14, 1<<20)
	written := testbed.Go(func() error { return errors.Join(write(client, data), client.CloseWrite()) })
	count, err := server.WriteTo(file)
	require.ErrorIs(t, err, syscall.EPERM)
	expectAll(t, io.NewSectionReader(file, 0, count), data[:count])
	expectAll(t, server, data[count:])
	require.NoError(t, testbed.Await(t, written))
}

func copyEndsWithAFileThatShrinks(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	require.NoError(t, errors.Join(client.SetWriteBuffer(64<<10), server.SetReadBuffer(64<<10)))
	data := testbed.Bytes(15, 2<<20)
	const left = 1<<20 + 1
	file := fileOf(t, data)
	copied := testbed.Go(func() error {
		count, err := client.ReadFrom(file)
		assert.EqualValues(t, left, count)
		return errors.Join(err, client.CloseWrite())
	})
	expect(t, server, string(data[:1]))
	require.NoError(t, file.Truncate(left))
	expectAll(t, server, data[1:left])
	require.NoError(t, testbed.Await(t, copied))
}

// A badDescriptor passes on the result of the system call, whose count is -1.
type badDescriptor struct{}

func (badDescriptor) Read(p []byte) (int, error) { return syscall.Read(-1, p) }

func copyTakesAFailedReadOfMinusOne(t *testing.T, n *testbed.Network) {
	client, _ := pair(t, n)
	count, err := client.ReadFrom(badDescriptor{})
	requireOpError(t, err, "readfrom", syscall.EBADF)
	assert.Zero(t, count)
}
