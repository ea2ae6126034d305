//go:build linux

package conformance

import (
	"errors"
	"io"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

const hang = testbed.Patience

func steady(t *testing.T, check func(*testing.T, *testbed.Network)) {
	testbed.Run(t, testbed.Bare|testbed.Variant, check)
}

func TestAPanicInARawFunctionRepeatsNothing(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		send(t, client, "abcd")
		time.Sleep(moment)
		require.Panics(t, func() {
			_ = rawOf(t, server).Read(func(fd uintptr) bool {
				_, _ = unix.Read(int(fd), make([]byte, 2))
				panic("in the handler")
			})
		})
		got := make([]byte, 2)
		require.NoError(t, errOf(io.ReadFull(server, got)))
		require.Equal(t, "cd", string(got))
	})
}

func TestOneConnectionsFunctionLeavesAnotherAlone(t *testing.T) {
	pairs := func(t *testing.T, n *testbed.Network) (first, secondClient, second rnet.Conn) {
		firstClient, first := pair(t, n)
		secondClient, second = pair(t, n)
		warm(t, n, firstClient, first)
		warm(t, n, secondClient, second)
		return first, secondClient, second
	}
	t.Run("blocking mode", func(t *testing.T) {
		steady(t, func(t *testing.T, n *testbed.Network) {
			first, _, second := pairs(t, n)
			require.NoError(t, rawOf(t, first).Read(func(fd uintptr) bool { return unix.SetNonblock(int(fd), false) == nil }))
			require.NoError(t, rawOf(t, second).Read(func(fd uintptr) bool {
				flags, _ := unix.FcntlInt(fd, unix.F_GETFL, 0)
				assert.NotZero(t, flags&unix.O_NONBLOCK, "a pool's look would hang")
				return true
			}))
		})
	})
	t.Run("copy", func(t *testing.T) {
		steady(t, func(t *testing.T, n *testbed.Network) {
			first, secondClient, second := pairs(t, n)
			var copied int
			require.NoError(t, rawOf(t, first).Read(func(fd uintptr) bool {
				copied, _ = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0)
				return true
			}))
			defer unix.Close(copied)
			send(t, secondClient, "second's")
			time.Sleep(moment)
			require.NoError(t, rawOf(t, second).Read(func(uintptr) bool {
				got := make([]byte, 8)
				count, _ := unix.Read(copied, got) // as the first connection's own goroutine might just now
				assert.Empty(t, string(got[:max(count, 0)]))
				return true
			}))
		})
	})
}

func TestLaterLooksNeedNoFreeDescriptor(t *testing.T) {
	steady(t, func(t *testing.T, n *testbed.Network) {
		client, server := pair(t, n)
		warm(t, n, client, server)
		for first := range 3 { // its first calls show that the function needs no stream
			_, err := look(t, client)
			require.ErrorIs(t, err, syscall.EAGAIN, first)
		}
		var limit syscall.Rlimit
		require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: limit.Max}))
		defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
		_, err := look(t, client)
		require.ErrorIs(t, err, syscall.EAGAIN)
	})
}

// Every kind of call at once, in both directions, with File in the middle.
func TestMixedCalls(t *testing.T) {
	for name, readers := range map[string]int{"Read": 1, "Read and raw reads": 2} {
		t.Run(name, func(t *testing.T) {
			testbed.Run(t, testbed.Bare|testbed.Kernel, func(t *testing.T, n *testbed.Network) {
				for round := range n.Scale(16) {
					mixCalls(t, n, round, readers)
				}
			})
		})
	}
}

func mixCalls(t *testing.T, n *testbed.Network, round, kinds int) {
	client, server := pair(t, n)
	data := testbed.Bytes(uint64(round), 1<<20)
	var stop atomic.Bool
	defer stop.Store(true)
	var calls []<-chan error
	taken := make(chan struct{})
	for _, c := range []rnet.Conn{client, server} {
		require.NoError(t, c.SetDeadline(time.Now().Add(hang)))
		raw := rawStream{rawOf(t, c)}
		go func() {
			for !stop.Load() {
				_ = raw.Control(func(uintptr) {})
				time.Sleep(200 * time.Microsecond)
			}
		}()
		calls = append(calls, testbed.Go(func() error {
			for i, rest := round, data; len(rest) > 0; i++ {
				size := min(len(rest), 1+i*7919%20_000)
				if err := write([]io.Writer{c, raw}[i/(1+round%5)%2], rest[:size]); err != nil {
					return err
				}
				rest = rest[size:]
			}
			<-taken
			return c.CloseWrite()
		}), testbed.Go(func() error {
			var got []byte
			for i, p := round, make([]byte, 9000); ; i++ {
				count, err := []io.Reader{c, raw}[i/(1+round%3)%kinds].Read(p[:1+i*104729%len(p)])
				if got = append(got, p[:count]...); errors.Is(err, io.EOF) && string(got) == string(data) {
					return nil
				} else if err != nil {
					return err
				}
			}
		}))
	}
	time.Sleep(time.Duration(round%8) * 500 * time.Microsecond)
	file, err := server.(filer).File()
	if close(taken); err == nil {
		defer file.Close()
	} else if !n.Is(testbed.Variant) {
		t.Errorf("round %d: %v", round, err)
	}
	for i, call := range calls {
		assert.NoError(t, testbed.Await(t, call), "round %d, call %d", round, i)
	}
	require.NoError(t, errors.Join(client.Close(), server.Close()))
}
