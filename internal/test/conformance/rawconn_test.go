//go:build linux

package conformance

import (
	"cmp"
	"errors"
	"io"
	"math/rand/v2"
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

func rawOf(t *testing.T, c net.Conn) syscall.RawConn {
	t.Helper()
	require.Implements(t, (*syscall.Conn)(nil), c)
	raw, err := c.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	return raw
}

func isOnPath(c net.Conn) bool {
	stats, _ := rnet.StatsOf(c)
	return stats.Carrier != "tcp"
}

// warm trades bytes until both directions are on the path, where there is one.
func warm(t *testing.T, n *testbed.Network, a, b net.Conn) {
	t.Helper()
	start := time.Now()
	for exchange(t, a, b); n.Is(testbed.Anchored) && !n.Is(testbed.Variant) && (!isOnPath(a) || !isOnPath(b)); exchange(t, a, b) {
		require.Less(t, time.Since(start), testbed.Patience, "no move to the path")
		for _, c := range []net.Conn{a, b} { // one whose descriptor has been seen moves only once it has waited
			require.NoError(t, c.SetReadDeadline(time.Now().Add(time.Millisecond)))
			requireTimeout(t, readByte(c), "read")
			require.NoError(t, c.SetReadDeadline(never))
		}
	}
}

// sendBanners moves only the server's direction to the path, where there is one.
func sendBanners(t *testing.T, n *testbed.Network, client, server net.Conn) {
	t.Helper()
	for start := time.Now(); n.Is(testbed.Anchored) && !isOnPath(server); expect(t, client, "banner") {
		require.Less(t, time.Since(start), testbed.Patience, "no move to the path")
		send(t, server, "banner")
	}
}

// newAndUsed runs check on a connection that has carried nothing, and on one that is on its path.
func newAndUsed(t *testing.T, n *testbed.Network, check func(t *testing.T, client, server rnet.Conn)) {
	for _, name := range []string{"new", "used"} {
		t.Run(name, func(t *testing.T) {
			client, server := pair(t, n)
			if name == "used" {
				warm(t, n, client, server)
			}
			check(t, client, server)
		})
	}
}

// look is a pool's check. It gives EAGAIN for a healthy connection.
func look(t *testing.T, c net.Conn) (got string, err error) {
	t.Helper()
	require.NoError(t, rawOf(t, c).Read(func(fd uintptr) bool {
		var p [1]byte
		var n int
		if n, err = syscall.Read(int(fd), p[:]); err == nil && n == 0 {
			err = io.EOF
		}
		got = string(p[:max(n, 0)])
		return true
	}))
	return got, err
}

func lookTellsADeadConnection(t *testing.T, n *testbed.Network) {
	for name, c := range map[string]struct {
		act  func(rnet.Conn) error
		got  string
		want error
	}{
		"closed":      {rnet.Conn.Close, "", io.EOF},
		"half-closed": {rnet.Conn.CloseWrite, "", io.EOF},
		"bytes":       {func(c rnet.Conn) error { return write(c, []byte("bye")) }, "b", nil},
		"reset":       {func(c rnet.Conn) error { return errors.Join(c.SetLinger(0), c.Close()) }, "", syscall.ECONNRESET},
	} {
		t.Run(name, func(t *testing.T) {
			newAndUsed(t, n, func(t *testing.T, client, server rnet.Conn) {
				_, err := look(t, client)
				require.ErrorIs(t, err, syscall.EAGAIN)
				require.NoError(t, c.act(server))
				got, err := look(t, client)
				// Within a host the first look must tell. A reset also has to end the path.
				mayLag := n.Is(testbed.Distant|testbed.Simulated) || n.Is(testbed.Anchored) && name == "reset"
				for start := time.Now(); mayLag && errors.Is(err, syscall.EAGAIN) && time.Since(start) < testbed.Patience; {
					got, err = look(t, client)
				}
				require.ErrorIs(t, err, c.want)
				if require.Equal(t, c.got, got); got != "" {
					expect(t, client, "ye")
				}
			})
		})
	}
}

func lookLeavesAHealthyConnectionAlone(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	_, err := look(t, client)
	require.ErrorIs(t, err, syscall.EAGAIN)
	warm(t, n, client, server)
	before, _ := rnet.StatsOf(client)
	for range 100 {
		_, err := look(t, client)
		require.ErrorIs(t, err, syscall.EAGAIN)
		exchange(t, client, server)
	}
	if after, _ := rnet.StatsOf(client); after.Moves == 0 { // a stalled machine may cause one
		assert.Equal(t, before.TCPBytesSent+before.TCPBytesReceived, after.TCPBytesSent+after.TCPBytesReceived)
		assert.Equal(t, before.Network, after.Network)
	}
}

// rawStream reads and writes as a program does that makes its own system calls.
type rawStream struct{ syscall.RawConn }

func (r rawStream) Read(p []byte) (n int, err error) {
	waitErr := r.RawConn.Read(func(fd uintptr) bool {
		n, err = unix.Read(int(fd), p)
		return !errors.Is(err, unix.EAGAIN)
	})
	if waitErr == nil && err == nil && n == 0 {
		return 0, io.EOF
	}
	return max(n, 0), cmp.Or(waitErr, err)
}

func (r rawStream) Write(p []byte) (n int, err error) {
	waitErr := r.RawConn.Write(func(fd uintptr) bool {
		for err = nil; err == nil && n < len(p); {
			var wrote int
			wrote, err = unix.Write(int(fd), p[n:])
			n += max(wrote, 0)
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return n, cmp.Or(waitErr, err)
}

func rawCallsCarryTheStream(t *testing.T, n *testbed.Network) {
	newAndUsed(t, n, func(t *testing.T, client, server rnet.Conn) {
		data := testbed.Bytes(7, n.Scale(3<<20))
		writers := []io.Writer{rawStream{rawOf(t, client)}, client}
		readers := []io.Reader{rawStream{rawOf(t, server)}, server}
		written := testbed.Go(func() error {
			random := rand.New(rand.NewPCG(1, 1))
			for i, rest := 0, data; len(rest) > 0; i++ {
				size := min(len(rest), 1+random.IntN(400_000)>>(4*random.IntN(4)))
				if err := write(writers[i%3/2], rest[:size]); err != nil {
					return err
				}
				rest = rest[size:]
			}
			return nil
		})
		var got []byte
		for i, random, p := 0, rand.New(rand.NewPCG(2, 2)), make([]byte, 100_000); len(got) < len(data); i++ {
			count, err := readers[i%3/2].Read(p[:1+random.IntN(len(p))>>(4*random.IntN(3))])
			require.NoError(t, err)
			got = append(got, p[:count]...)
		}
		require.NoError(t, testbed.Await(t, written))
		requireSame(t, data, got)
		warm(t, n, client, server) // raw calls keep no stream off its path
		require.NoError(t, client.CloseWrite())
		expectEOF(t, readers[0])
	})
}

func rawReadWaitsForMoreThanItPeeked(t *testing.T, n *testbed.Network) {
	newAndUsed(t, n, func(t *testing.T, client, server rnet.Conn) {
		send(t, client, "he")
		var calls int
		peeked := block(t, func() error {
			return rawOf(t, server).Read(func(fd uintptr) bool {
				calls++
				count, _, _ := unix.Recvfrom(int(fd), make([]byte, 5), unix.MSG_PEEK)
				return count == 5
			})
		})
		send(t, client, "llo")
		require.NoError(t, testbed.Await(t, peeked))
		assert.Less(t, calls, 20, "it was called with nothing new")
		expect(t, server, "hello")
	})
}

// awaitEvent gives up in the end, and the call that follows then fails with EAGAIN.
func awaitEvent(fd uintptr, event int16) {
	for count, start := 0, time.Now(); count <= 0 && time.Since(start) < hang; {
		count, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: event}}, 1000)
	}
}

// A number reads and writes a descriptor, and waits as an event loop does.
type number uintptr

func (fd number) Read(p []byte) (int, error) {
	awaitEvent(uintptr(fd), unix.POLLIN)
	n, err := unix.Read(int(fd), p)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return max(n, 0), err
}

func (fd number) Write(p []byte) (n int, err error) {
	for err == nil && n < len(p) {
		awaitEvent(uintptr(fd), unix.POLLOUT)
		var wrote int
		wrote, err = unix.Write(int(fd), p[n:])
		n += max(wrote, 0)
	}
	return n, err
}

func rawFunctionsMayBlock(t *testing.T, n *testbed.Network) {
	newAndUsed(t, n, func(t *testing.T, client, server rnet.Conn) {
		data, got := testbed.Bytes(8, 600_000), []byte(nil)
		var readErr, writeErr error
		read := block(t, func() error {
			return rawOf(t, server).Read(func(fd uintptr) bool {
				got, readErr = io.ReadAll(number(fd))
				return true
			})
		})
		require.NoError(t, rawOf(t, client).Write(func(fd uintptr) bool {
			writeErr = write(number(fd), data)
			return true
		}))
		require.NoError(t, errors.Join(writeErr, client.CloseWrite(), testbed.Await(t, read)))
		require.NoError(t, readErr)
		requireSame(t, data, got)
	})
}

func rawCallsObeyDeadlinesAndClose(t *testing.T, n *testbed.Network) {
	newAndUsed(t, n, func(t *testing.T, client, _ rnet.Conn) {
		raw := rawStream{rawOf(t, client)}
		read := block(t, func() error { return readByte(raw) })
		require.NoError(t, client.SetDeadline(longAgo))
		requireTimeout(t, testbed.Await(t, read), "raw-read")
		requireTimeout(t, write(raw, []byte("x")), "raw-write")
		require.NoError(t, client.SetDeadline(never))

		read, written := block(t, func() error { return readByte(raw) }), block(t, func() error { return writeUntilError(raw) })
		require.NoError(t, client.SetLinger(0))
		require.NoError(t, client.Close())
		requireOpError(t, testbed.Await(t, read), "raw-read", net.ErrClosed)
		requireOpError(t, testbed.Await(t, written), "raw-write", net.ErrClosed)
		requireOpError(t, raw.Control(func(uintptr) { t.Error("it was called") }), "raw-control", net.ErrClosed)
		_, err := client.(filer).File()
		requireOpError(t, err, "file", net.ErrClosed)
	})
}

func timedOutRawWriteLosesNothing(t *testing.T, n *testbed.Network) {
	newAndUsed(t, n, func(t *testing.T, client, server rnet.Conn) {
		raw, source, total := rawStream{rawOf(t, client)}, testbed.Stream(9), 0
		for chunk := make([]byte, 300_000); ; {
			_, _ = source.Read(chunk)
			require.NoError(t, client.SetWriteDeadline(time.Now().Add(3*moment)))
			count, err := raw.Write(chunk)
			if total += count; err != nil {
				require.ErrorIs(t, err, os.ErrDeadlineExceeded)
				break
			}
			require.Less(t, total, 256<<20, "unread bytes have no bound")
		}
		require.NoError(t, client.CloseWrite())
		expectAll(t, server, testbed.Bytes(9, total))
	})
}

func controlReachesTheSocket(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	require.NoError(t, rawOf(t, server).Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		require.NoError(t, err)
		assert.EqualValues(t, unix.BPF_TCP_ESTABLISHED, info.State)
		require.NoError(t, unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
	}))
	warm(t, n, client, server)
	require.NoError(t, server.Close())
	requireFatal(t, readByte(client), "read", syscall.ECONNRESET)
}

func numberOf(t *testing.T, c net.Conn) (fd number) {
	t.Helper()
	require.NoError(t, rawOf(t, c).Control(func(own uintptr) { fd = number(own) }))
	return fd
}

// The server's banner is on the path, since its client has been waiting for it.
func eventLoopKeepsTheNumber(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	sendBanners(t, n, client, server)
	fd := numberOf(t, server)
	for range 50 {
		send(t, client, "ping")
		expect(t, fd, "ping")
		send(t, fd, "pong")
		send(t, server, "!")
		expect(t, client, "pong!")
	}
	send(t, fd, "bye")
	require.NoError(t, server.Close())
	expectAll(t, client, []byte("bye"))
}

func eventLoopCopiesTheDescriptor(t *testing.T, n *testbed.Network) {
	newAndUsed(t, n, func(t *testing.T, client, server rnet.Conn) {
		send(t, client, "early")
		var fd int
		var err error
		require.NoError(t, rawOf(t, server).Control(func(own uintptr) { fd, err = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) }))
		require.NoError(t, errors.Join(err, server.Close()))
		expect(t, number(fd), "early")
		for range 20 {
			send(t, client, "ping")
			expect(t, number(fd), "ping")
			send(t, number(fd), "pong")
			expect(t, client, "pong")
		}
		require.NoError(t, unix.Close(fd))
		expectEOF(t, client)
	})
}
