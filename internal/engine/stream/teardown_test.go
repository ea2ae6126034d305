package stream_test

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/rsock"
)

// abort resets c, and lets its teardown run.
func abort(t *testing.T, c *rsock.Conn) {
	t.Helper()
	require.NoError(t, errors.Join(c.SetLinger(0), c.Close()))
	idle(0)
}

func TestCompletionsThatOutliveTheirQPLeaveTheCQWithIt(t *testing.T) {
	onBothQueues(t, oneCQ, func(t *testing.T, w *world) {
		tp, late := w.tapClient(new(tap)), 0
		keeper := w.connect()
		tp.qpClosed = func() {
			held := tp.take()
			late = len(held)
			tp.show(held...)
		}
		for range 40 {
			p := w.connect()
			w.client.Pause() // so that only the teardown polls
			tp.hold()
			send(t, p.b, content(0, 7*payload))
			abort(t, p.a)
			require.GreaterOrEqual(t, late, 7)
			require.Empty(t, tp.unpolled(), "their entries are another connection's now")
			w.client.Resume()
			idle(0)
		}
		tp.qpClosed = nil
		assert.Less(t, w.client.stats().RecvPoolInUse, 120*stride, "their buffers came back")
		exchange(t, 1<<20, keeper)
	})
}

// reuseQPNumber returns the completions that a connection never saw, from what
// it did last, and a new connection with its QP number.
func (w *world) reuseQPNumber(last func(pair)) (tp *tap, stale []ibv.Completion, p pair) {
	tp = w.tapClient(new(tap))
	w.connect() // keeps the device open
	old := w.connect()
	tp.hold()
	last(old)
	abort(w.t, old.a)
	stale, p = tp.take(), w.connect()
	require.NotEmpty(w.t, stale)
	require.Equal(w.t, stale[0].QP, p.a.Stats().QP)
	return tp, stale, p
}

func TestEarlierConnectionsFailedSendEndsNoOther(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		tp, stale, p := w.reuseQPNumber(func(old pair) { send(t, old.a, content(0, 2000)) })
		stale[0].Status = ibv.StatusRetryExceeded
		tp.deliver(stale[0])
		exchange(t, 1<<20, p)
	})
}

func TestEarlierConnectionsSendConfirmsNoOther(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		tp, stale, p := w.reuseQPNumber(func(old pair) { send(t, old.a, content(0, 2000)) })
		w.server.Vanish()
		send(t, p.a, content(0, 2000))
		before := w.client.stats().SendPoolInUse
		tp.deliver(stale[0])
		assert.Equal(t, before, w.client.stats().SendPoolInUse, "the device still reads that buffer")
		require.ErrorIs(t, p.a.Close(), syscall.ETIMEDOUT)
	})
}

func TestEarlierConnectionsReceiveEndsNoOther(t *testing.T) {
	simulate(t, oneCQNoSRQ, func(t *testing.T, w *world) {
		tp, stale, p := w.reuseQPNumber(func(pair) {})
		tp.deliver(stale[len(stale)/2])
		exchange(t, 1<<20, p)
	})
}

func TestUnreadBytesOutliveTheirDevice(t *testing.T) {
	onBothQueues(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		send(t, p.b, content(0, 3*payload))
		idle(0)
		require.Zero(t, p.a.Stats().BytesSpilled)
		abort(t, p.b)
		idle(time.Second)
		require.Zero(t, w.client.stats().RecvPoolBytes, "the device is closed")
		require.EqualValues(t, 3*payload, p.a.Stats().BytesSpilled)
		expect(t, p.a, content(0, 3*payload))
		requireAsOnTCP(t, readError(p.a), "read", syscall.ECONNRESET)
	})
}

func TestEndedConnectionKeepsOnlyTheWindowThatItsUnreadBytesNeed(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		const unread = firstWindow + 1000
		p := w.connect()
		send(t, p.a, content(0, unread))
		idle(0)
		require.EqualValues(t, 3*firstWindow, w.server.grownWindows())
		abort(t, p.a)
		assert.EqualValues(t, unread-firstWindow, w.server.grownWindows())
		expect(t, p.b, content(0, unread))
		assert.Zero(t, w.server.grownWindows())
	})
}

func TestEndedConnectionsLeaveNoMemoryRegistered(t *testing.T) {
	// Without inline room, each connection has a slab too.
	s := oneCQNoSRQ
	s.fabric.MaxInline, s.conn.KeepAlive = -1, -1
	simulate(t, s.tight(1<<30), func(t *testing.T, w *world) {
		w.connect() // keeps the device open
		idle(time.Minute)
		before, _ := w.client.stack.PinnedMemory()

		pairs := w.connectMany(12)
		w.server.Vanish()
		for _, p := range pairs {
			send(t, p.a, content(0, 2000))
			send(t, p.a, content(0, 10)) // coalesced behind it
		}
		require.Equal(t, 2*len(pairs)*stride, w.client.stats().SendPoolInUse)
		for _, p := range pairs {
			abort(t, p.a)
		}
		assert.Zero(t, w.client.stats().SendPoolInUse)
		idle(time.Minute)
		after, _ := w.client.stack.PinnedMemory()
		assert.Equal(t, before, after)
	})
}

func TestBytesThatArriveAfterCloseTakeNoMemory(t *testing.T) {
	// On iWARP, Close waits for the peer's answer to FIN.
	simulate(t, setup{fabric: ibvtest.Config{IWARP: true}}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		closed := start(c.Close)
		require.True(t, r.sendMany(3*payload))
		require.NoError(t, <-closed)
		idle(time.Hour)
		require.Empty(t, w.server.streams())
		assert.Zero(t, w.server.unreadMemory())
	})
}

func TestDeviceThatIsUsedAgainWhileItLingersStillCloses(t *testing.T) {
	for _, use := range []time.Duration{time.Millisecond, time.Second} {
		simulate(t, setup{}, func(t *testing.T, w *world) {
			abort(t, w.connect().a)
			idle(10 * time.Millisecond)
			p := w.connect()
			idle(use)
			abort(t, p.a)
			idle(95 * time.Millisecond)
			assert.Positive(t, w.client.stats().CQs, "it lingers anew")
			idle(10 * time.Millisecond)
			assert.Zero(t, w.client.stats().CQs, "after a use of %v", use)
		})
	}
}

func TestDeviceFailureIsNotBlamedForAResetBeforeIt(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		w.tapClient(&tap{disconnect: func() {
			w.client.Inject(w.client.addr.Addr(), ibv.EventDeviceRemoved)
			time.Sleep(time.Millisecond)
		}})
		p := w.connect()
		abort(t, p.b)
		requireAsOnTCP(t, readError(p.a), "read", syscall.ECONNRESET)
	})
}

func TestTimeoutOnIWARPIsNoReset(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{IWARP: true}}, func(t *testing.T, w *world) {
		p := w.connect()
		engine(p.a).FailThenDisconnect(ibv.StatusRetryExceeded)
		requireFatal(t, readError(p.a), syscall.ETIMEDOUT)
	})
}
