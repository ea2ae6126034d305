package stream_test

import (
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/rsock"
)

func TestStackNeedsAProvider(t *testing.T) {
	_, err := rsock.NewStack(nil, rsock.StackConfig{})
	require.ErrorContains(t, err, "provider is nil")
}

func TestKeepAlivePeriodTakesEffectAtOnce(t *testing.T) {
	simulate(t, patient, func(t *testing.T, w *world) {
		p, began := w.connect(), time.Now()
		w.server.Vanish()
		require.NoError(t, p.a.SetKeepAlivePeriod(time.Second))
		requireFatal(t, readError(p.a), syscall.ETIMEDOUT)
		assert.Equal(t, time.Second+retries, time.Since(began))
	})
}

func TestNoDelayCanBeTurnedOnAgain(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		for noDelay, want := range map[bool]uint64{false: 1, true: 3} {
			p := w.connect()
			require.NoError(t, p.a.SetNoDelay(!noDelay))
			require.NoError(t, p.a.SetNoDelay(noDelay))
			w.client.Pause()
			for range 3 {
				send(t, p.a, content(0, 1))
			}
			assert.Equal(t, want, p.a.Stats().SegmentsSent, "no delay: %v", noDelay)
			w.client.Resume()
		}
	})
}

func TestRenamedConnectionGoesByItsNewNames(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		c, local, remote := w.connect().a, &net.TCPAddr{Port: 1}, &net.TCPAddr{Port: 2}
		engine(c).Rename(stream.Names{Network: "tcp", Local: local, Remote: remote})
		assert.Equal(t, []net.Addr{local, remote}, []net.Addr{c.LocalAddr(), c.RemoteAddr()})
		require.NoError(t, c.Close())
		assert.Equal(t, &net.OpError{Op: "read", Net: "tcp", Source: local, Addr: remote, Err: net.ErrClosed}, readError(c))
	})
}

func TestConnsAreTheOnesThatTheProgramHolds(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		assert.Same(t, engine(w.connect().a), w.client.streams()[0])
	})
}
