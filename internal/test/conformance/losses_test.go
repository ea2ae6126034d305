//go:build linux

package conformance

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func fileOf(t *testing.T, data []byte) *os.File {
	t.Helper()
	name := filepath.Join(t.TempDir(), "data")
	require.NoError(t, os.WriteFile(name, data, 0o600))
	file, err := os.OpenFile(name, os.O_RDWR, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func fileCopyResumesAfterADeadline(t *testing.T, n *testbed.Network) {
	data := testbed.Bytes(6, 1<<20+1)
	for name, copier := range map[string]func(rnet.Conn, *os.File) func() (int64, error){
		"Copy": func(c rnet.Conn, f *os.File) func() (int64, error) {
			return func() (int64, error) { return io.Copy(c, f) }
		},
		"ReadFrom": func(c rnet.Conn, f *os.File) func() (int64, error) {
			return func() (int64, error) { return c.ReadFrom(f) }
		},
		"limited": func(c rnet.Conn, f *os.File) func() (int64, error) {
			limited := io.LimitReader(f, int64(len(data)))
			return func() (int64, error) { return io.Copy(c, limited) }
		},
		"lending": func(c rnet.Conn, f *os.File) func() (int64, error) {
			return func() (int64, error) { return io.Copy(rnet.Lending(c), f) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := pair(t, n)
			require.NoError(t, errors.Join(client.SetWriteBuffer(64<<10), server.SetReadBuffer(64<<10)))
			resume := copier(client, fileOf(t, data))
			require.NoError(t, client.SetWriteDeadline(time.Now().Add(moment)))
			first, err := resume()
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)

			require.NoError(t, client.SetWriteDeadline(never))
			copied := testbed.Go(func() error {
				second, err := resume()
				assert.EqualValues(t, len(data), first+second)
				return errors.Join(err, client.CloseWrite())
			})
			expectAll(t, server, data)
			require.NoError(t, testbed.Await(t, copied))
		})
	}
}

// A fullWriter takes room bytes.
type fullWriter struct {
	bytes.Buffer
	room int
}

func (w *fullWriter) Write(p []byte) (int, error) {
	n, _ := w.Buffer.Write(p[:min(len(p), w.room-w.Len())])
	if n < len(p) {
		return n, syscall.ENOSPC
	}
	return n, nil
}

func copyOutKeepsWhatWasNotTaken(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	data := testbed.Bytes(7, 600_000)
	written := testbed.Go(func() error { return errors.Join(write(client, data), client.CloseWrite()) })
	w := &fullWriter{room: 100_001}
	count, err := server.WriteTo(struct{ io.Writer }{w})
	require.ErrorIs(t, err, syscall.ENOSPC)
	require.EqualValues(t, w.room, count)
	requireSame(t, data[:w.room], w.Bytes())
	expectAll(t, server, data[w.room:])
	require.NoError(t, testbed.Await(t, written))
}

// truncatedMapping maps data, and then cuts the file to sound bytes, a multiple
// of any page size.
func truncatedMapping(t *testing.T, data []byte, sound int) []byte {
	t.Helper()
	file := fileOf(t, data)
	mapping, err := unix.Mmap(int(file.Fd()), 0, len(data), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, unix.Munmap(mapping)) })
	require.NoError(t, file.Truncate(int64(sound)))
	return mapping
}

func writeFromMemoryThatFaults(t *testing.T, n *testbed.Network) {
	const sound = 64 << 10
	data := testbed.Bytes(8, 4*sound)
	mapping := truncatedMapping(t, data, sound)
	client, server := pair(t, n)
	// More rounds than there are credits or slots, should a fault use one up.
	for range n.Scale(160) / 2 {
		for _, size := range []int{1, 100, 3000, sound} {
			count, err := client.Write(mapping[sound:][:size])
			requireAsSystemCall(t, err, "write", syscall.EFAULT)
			require.Zero(t, count)
		}
	}

	count, err := client.Write(mapping)
	requireAsSystemCall(t, err, "write", syscall.EFAULT)
	require.LessOrEqual(t, count, sound)
	want := bytes.Clone(data[:count])

	// These meet the fault while small writes coalesce.
	send(t, client, string(data[:3000]))
	send(t, client, "gathered")
	requireAsSystemCall(t, write(client, mapping[sound:][:10]), "write", syscall.EFAULT)
	total, err := rnet.WriteBuffers(client, [][]byte{[]byte("head"), mapping[sound:][:10], []byte("tail")})
	requireAsSystemCall(t, err, "writev", syscall.EFAULT)
	want = append(append(append(want, data[:3000]...), "gathered"...), "head"[:total]...)

	expect(t, server, string(want))
	exchange(t, client, server)
}

func readIntoMemoryThatFaults(t *testing.T, n *testbed.Network) {
	mapping := truncatedMapping(t, make([]byte, 64<<10), 0)
	client, server := pair(t, n)
	for _, size := range []int{10, 3000, 30_000} {
		data := testbed.Bytes(uint64(size), size)
		send(t, client, string(data))
		count, err := server.Read(mapping)
		requireAsSystemCall(t, err, "read", syscall.EFAULT)
		require.Zero(t, count)
		expect(t, server, string(data))
	}
}

// requireAsSystemCall takes err apart as clients do by hand.
func requireAsSystemCall(t *testing.T, err error, call string, errnos ...syscall.Errno) {
	t.Helper()
	require.IsType(t, (*net.OpError)(nil), err)
	var want []error
	for _, errno := range errnos {
		want = append(want, os.NewSyscallError(call, errno))
	}
	require.Contains(t, want, errors.Unwrap(err), "got %v", err)
}

func resetsUnwrapByHand(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	exchange(t, client, server)
	reset(t, server)
	requireAsSystemCall(t, readByte(client), "read", syscall.ECONNRESET)
	requireAsSystemCall(t, writeUntilError(client), "write", syscall.ECONNRESET, syscall.EPIPE)

	client, server = pair(t, n)
	require.NoError(t, server.Close())
	expectEOF(t, client)
	requireAsSystemCall(t, writeUntilError(client), "write", syscall.EPIPE)
}

func closeSeesBytesThatJustArrived(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	for range 50 {
		client, server := n.Connect(t, ln), testbed.Accept(t, ln)
		exchange(t, client, server) // a reader that was just served is not woken for the next
		send(t, client, "0123456789")
		require.NoError(t, server.Close())
		requireAsSystemCall(t, readByte(client), "read", syscall.ECONNRESET)
	}
}

func bothEndsWriteBeforeReading(t *testing.T, n *testbed.Network) {
	size := 3 << 20
	if n.Is(testbed.Kernel) || n.Is(testbed.Adapter) && testing.Short() {
		size = 1 << 20 // the kernel's buffers are settings of the host
	}
	client, server := pair(t, n)
	request, response := testbed.Bytes(10, size), testbed.Bytes(11, size)
	require.NoError(t, testbed.Await(t, testbed.Go(func() error {
		return errors.Join(write(client, request), write(server, response))
	})))
	expect(t, server, string(request))
	expect(t, client, string(response))
}

// collectUntil collects garbage until done yields.
func collectUntil[T any](t *testing.T, done <-chan T) T {
	t.Helper()
	for deadline := time.Now().Add(testbed.Patience); time.Now().Before(deadline); {
		runtime.GC()
		select {
		case value := <-done:
			return value
		case <-time.After(moment):
		}
	}
	require.FailNow(t, "never collected")
	panic("unreachable")
}

func droppedConnectionIsClosed(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	func() {
		conn, err := n.Dial(t.Context(), ln.Addr().String())
		require.NoError(t, err)
		send(t, conn, "last")
	}()
	server := testbed.Accept(t, ln)
	expect(t, server, "last")
	require.Same(t, io.EOF, collectUntil(t, testbed.Go(func() error { return readByte(server) })))
}

func blockedCallKeepsItsConnection(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	for name, call := range map[string]func(net.Conn) error{
		"Read":  func(c net.Conn) error { return readByte(c) },
		"Write": func(c net.Conn) error { return write(c, make([]byte, 8<<20)) },
		"Peek":  func(c net.Conn) error { _, err := rnet.Lending(c).Peek(); return err },
	} {
		result := testbed.Go(func() error {
			conn, err := n.Dial(t.Context(), ln.Addr().String())
			if err != nil {
				return err
			}
			_ = conn.(rnet.Conn).SetWriteBuffer(32 << 10)
			return call(conn)
		})
		server := asTCP(t, testbed.Accept(t, ln))
		require.NoError(t, server.SetReadBuffer(32<<10))
		for range 3 {
			runtime.GC()
			time.Sleep(moment)
		}
		require.Empty(t, result, name)
		reset(t, server)
		requireCause(t, testbed.Await(t, result), syscall.ECONNRESET, syscall.EPIPE)
	}
}

func failedCopyOutLeavesNothingUnread(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	send(t, client, "dropped")
	require.ErrorIs(t, errOf(server.WriteTo(struct{ io.Writer }{new(fullWriter)})), syscall.ENOSPC)
	require.NoError(t, server.Close())
	expectEOF(t, client)
}
