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

func copyAndClose(t *testing.T, c rnet.Conn) *os.File {
	t.Helper()
	var fd int
	var err error
	require.NoError(t, rawOf(t, c).Control(func(own uintptr) { fd, err = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) }))
	require.NoError(t, errors.Join(err, c.Close()))
	file := os.NewFile(uintptr(fd), "copy")
	t.Cleanup(func() { _ = file.Close() })
	require.NoError(t, file.SetDeadline(time.Now().Add(hang)))
	return file
}

// The server has only written. Its client uploads what the kernel takes, and closes.
func TestTheDescriptorAfterThePeersCloseLosesNothing(t *testing.T) {
	for name, touch := range map[string]func(*testing.T, rnet.Conn){
		"nothing": func(*testing.T, rnet.Conn) {},
		"Control": func(t *testing.T, c rnet.Conn) { require.NoError(t, rawOf(t, c).Control(func(uintptr) {})) },
		"File": func(t *testing.T, c rnet.Conn) {
			if file, err := c.(filer).File(); assert.NoError(t, err) {
				_ = file.Close()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			steady(t, func(t *testing.T, n *testbed.Network) {
				client, server := pair(t, n)
				sendBanners(t, n, client, server)
				total := fill(t, client)
				require.NoError(t, client.Close())
				time.Sleep(10 * moment)
				touch(t, server)
				got, err := io.ReadAll(server)
				require.NoError(t, err, "after %d bytes of %d", len(got), total)
				requireSame(t, testbed.Bytes(fillSeed, total), got)
			})
		})
	}
}

// An error would do. An EOF in place of the request does not.
func TestACopyGetsNoFalseEOF(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		send(t, client, "request")
		require.NoError(t, client.CloseWrite())
		time.Sleep(10 * moment)
		if got, err := io.ReadAll(copyAndClose(t, server)); err == nil {
			require.Equal(t, "request", string(got))
		}
	})
}

func TestACopyGetsNoForeignBytes(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		send(t, server, "welcome to the server")
		time.Sleep(10 * moment)
		copyAndClose(t, server)
		time.Sleep(10 * moment)
		got := make([]byte, 5)
		if _, err := io.ReadFull(copyAndClose(t, client), got); !errors.Is(err, syscall.ECONNRESET) {
			require.Equal(t, "welco", string(got), "and %v", err)
		}
	})
}

// No byte has left TCP, and the copy is all that an event loop needs.
func TestACopyOutlivesAWriteAndClose(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		var fd int
		require.NoError(t, rawOf(t, server).Control(func(own uintptr) { fd, _ = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) }))
		defer unix.Close(fd)
		send(t, server, "hello ")
		require.NoError(t, server.Close())
		send(t, number(fd), "world")
		expect(t, client, "hello world")
	})
}

// The program waits only in poll, and calls Read for bytes that are there.
func TestPollThenRead(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		fd := numberOf(t, server)
		for i := range 20 {
			send(t, client, "ping")
			ready := -1
			for ready < 0 {
				ready, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(hang.Milliseconds()))
			}
			require.Equal(t, 1, ready, "message %d never showed", i)
			expect(t, server, "ping")
			time.Sleep(time.Millisecond)
		}
	})
}

func TestAWriteWithinControlTakesItsTurn(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		body := string(testbed.Bytes(1, 1000))
		send(t, server, "header")
		require.NoError(t, rawOf(t, server).Control(func(fd uintptr) { _ = write(number(fd), []byte(body)) }))
		expect(t, client, "header"+body)
		send(t, server, "trailer")
		expect(t, client, "trailer")
	})
}

func TestTheErrorQueueIsNoFailure(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		require.NoError(t, rawOf(t, client).Control(func(fd uintptr) {
			assert.NoError(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_TIMESTAMPING,
				unix.SOF_TIMESTAMPING_TX_SOFTWARE|unix.SOF_TIMESTAMPING_SOFTWARE|unix.SOF_TIMESTAMPING_OPT_TSONLY))
		}))
		exchange(t, client, server)
		time.Sleep(moment)
		takeFile(t, client)
	})
}

func TestStatsCountNoFIN(t *testing.T) {
	testbed.Run(t, testbed.Bare|testbed.Variant|testbed.Kernel, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		numberOf(t, client)
		require.NoError(t, client.CloseWrite())
		send(t, server, "abc")
		require.NoError(t, server.CloseWrite())
		time.Sleep(moment)
		expectAll(t, client, []byte("abc"))
		stats, _ := rnet.StatsOf(client)
		require.EqualValues(t, 3, stats.BytesReceived)
	})
}

func TestBothEndsCopyAtOnce(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		for round := range n.Scale(100) {
			t.Run("", func(t *testing.T) {
				client, server := pair(t, n)
				warm(t, n, client, server)
				var other *os.File
				taken := testbed.Go(func() error { other = copyAndClose(t, client); return nil })
				for start := time.Now(); time.Since(start) < time.Duration(round)*time.Microsecond; {
				}
				file := copyAndClose(t, server)
				require.NoError(t, testbed.Await(t, taken))
				send(t, file, "a")
				send(t, other, "b")
				expect(t, other, "a")
				expect(t, file, "b")
			})
		}
	})
}

// A sender that never reads looks at TCP_INFO before each Write.
func TestAPollerKeepsASenderOnItsPath(t *testing.T) {
	testbed.Run(t, testbed.Bare|testbed.Variant|testbed.Kernel, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		sendBanners(t, n, client, server)
		read := testbed.Go(func() error { return errOf(io.Copy(io.Discard, client)) })
		for chunk := range n.Scale(2000) {
			if chunk%4 == 0 {
				numberOf(t, server)
			}
			require.NoError(t, write(server, make([]byte, 32<<10)))
		}
		require.NoError(t, errors.Join(server.CloseWrite(), testbed.Await(t, read)))
		stats, _ := rnet.StatsOf(server)
		assert.Less(t, stats.TCPBytesSent, stats.BytesSent/5, "of %d, in %d moves", stats.BytesSent, stats.Moves)
	})
}

func TestACopyOutlivesTwoClosesAtOnce(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		for range n.Scale(20) {
			t.Run("", func(t *testing.T) {
				client, server := pair(t, n)
				warm(t, n, client, server)
				var fd int
				require.NoError(t, rawOf(t, server).Control(func(own uintptr) { fd, _ = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) }))
				defer unix.Close(fd)
				closed := testbed.Go(server.Close)
				require.ErrorIs(t, errors.Join(server.Close(), testbed.Await(t, closed)), net.ErrClosed)
				send(t, client, "ping")
				expect(t, number(fd), "ping")
			})
		}
	})
}
