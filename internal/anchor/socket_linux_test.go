package anchor_test

import (
	"errors"
	"io"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/anchor"
)

// The simulated socket must give what the kernel's does.
func TestSocketEnds(t *testing.T) {
	for name, c := range map[string]struct {
		guard, unread bool
		// err is the first that Write gives, once it has been sent a reset.
		err error
	}{
		"closed":                   {err: syscall.EPIPE},
		"closed with bytes unread": {unread: true, err: syscall.ECONNRESET},
		"closed while guarded":     {guard: true, err: syscall.ECONNRESET},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(t *testing.T, r *rig) {
				sockets, _ := r.sockets()
				s, peer := sockets[0], sockets[1]
				defer s.Close()
				var hungUp, failed atomic.Bool
				require.NoError(t, s.Watch(func(e anchor.Events) {
					failed.Store(failed.Load() || e.Failed)
					hungUp.Store(e.HungUp)
				}))
				if r.write(peer, []byte("last")); c.unread {
					r.write(s, []byte("unread"))
				}
				r.await("acknowledgements", func() bool { return s.Unacknowledged()+peer.Unacknowledged() == 0 })
				peer.Guard(c.guard)
				require.Equal(t, -1, peer.Linger())
				require.NoError(t, peer.Close())
				if r.await("a hangup", hungUp.Load); errors.Is(c.err, syscall.EPIPE) {
					require.False(t, failed.Load())
					r.write(s, []byte("too late"))
				}
				r.await("a failure", failed.Load)
				_, err := s.Write([]byte("a"))
				require.ErrorIs(t, err, c.err)
				require.NoError(t, s.TakeError(), "an error is reported once")
				r.expect(s, []byte("last"))
				_, err = s.Read(make([]byte, 1))
				require.ErrorIs(t, err, io.EOF)
			})
		})
	}
}

// A connection under light traffic does this on every tick.
func TestGuardAllocatesNothing(t *testing.T) {
	sockets, _ := (&rig{t: t}).sockets()
	defer sockets[0].Close()
	defer sockets[1].Close()
	require.Zero(t, testing.AllocsPerRun(100, func() {
		sockets[0].Guard(true)
		sockets[0].Guard(false)
	}))
}
