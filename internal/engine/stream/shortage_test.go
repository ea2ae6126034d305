package stream_test

import (
	"context"
	"errors"
	"os"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/rsock"
)

func TestWriteGivesBackABufferThatItWaitedForAndDidNotUse(t *testing.T) {
	simulate(t, scarce, func(t *testing.T, w *world) {
		tp := w.tapClient(new(tap))
		p := w.connect()
		loan, err := w.connect().a.Borrow()
		require.NoError(t, err)
		w.holdBuffers(4)
		w.holdBuffers(3)
		idle(0)

		// The Write polls once as it begins to wait. Its turn comes, and then its deadline.
		tp.poll = func() {
			tp.poll = nil
			_, err := loan.Commit(0)
			idle(0)
			require.NoError(t, errors.Join(err, p.a.SetWriteDeadline(time.Now())))
		}
		for range 2 {
			_, err = p.a.Write(content(0, 5000))
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			assert.Equal(t, 7*tightStride, w.client.stats().SendPoolInUse)
		}
	})
}

func TestSendPoolIsNotStuckOnceItsWritersAreServed(t *testing.T) {
	simulate(t, scarce, func(t *testing.T, w *world) {
		p := w.connect()
		w.holdBuffers(4)
		for range 2 {
			release := w.holdBuffers(4)
			written := startWrite(p.a, content(0, 5000))
			require.Empty(t, written, "it waits for a buffer, and does not trickle")
			release()
			require.NoError(t, <-written)
			idle(time.Second)
		}
	})
}

func TestSendPoolIsNotStuckWhileBuffersComeBack(t *testing.T) {
	simulate(t, scarce, func(t *testing.T, w *world) {
		away := w.node(w.stack)
		first, second := w.link(w.client, away), w.connect()
		away.Inject(away.addr.Addr(), ibv.EventPortDown)
		w.holdBuffers(4)
		w.holdBuffers(3)
		release, began := w.holdBuffers(1), time.Now()
		startWrite(first.a, content(0, 5000))
		written := startWrite(second.a, content(0, 5000))
		idle(100 * time.Millisecond)
		release() // to the first, which keeps it
		require.NoError(t, <-written)
		assert.Equal(t, 400*time.Millisecond, time.Since(began))
	})
}

func TestOneConnectionsCreditsFitTheSRQ(t *testing.T) {
	for _, limit := range []int64{2 << 20, 8 << 20, 1 << 30} {
		simulate(t, setup{}.tight(limit), func(t *testing.T, w *world) {
			p := w.connect()
			w.server.Pause()
			for p.a.Stats().SendCredits > 2 {
				send(t, p.a, content(0, 1))
				idle(0)
				require.Zero(t, w.client.Counters().RNRs, "limit %d", limit)
			}
		})
	}
}

func TestUnreadBudgetComesBackForEverySizeOfBlock(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		for size := 512; size <= 4096; size += 256 {
			p := w.connect()
			send(t, p.a, content(0, size))
			abort(t, p.a) // which moves the bytes to ordinary memory
			expect(t, p.b, content(0, size))
			require.Zero(t, w.server.unreadMemory(), "%d bytes", size)
		}
	})
}

func TestCQsFollowTheCoresAsFarAsTheDeviceHasThem(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(12))
	for most, want := range map[int]int{2: 2, 100: 3} {
		simulate(t, setup{}.tight(1<<30), func(t *testing.T, w *world) {
			w.tapClient(new(tap)).attr = func(a *ibv.DeviceAttr) { a.MaxCQ = most }
			exchange(t, 1000, w.connectMany(5)...)
			assert.Equal(t, want, w.client.stats().CQs)
		})
	}
}

func TestPartlyReadBuffersGoBackToAPoolThatNeedsThem(t *testing.T) {
	simulate(t, setup{}.tight(8<<20), func(t *testing.T, w *world) {
		// More of them than the receive pool has buffers.
		pairs := w.connectMany(120)
		for i, p := range pairs {
			send(t, p.a, content(i, tightPayload))
			idle(0)
			require.Equal(t, tightPayload, p.b.Stats().Unread, "connection %d", i)
			expect(t, p.b, content(i, 10_000))
		}
		assert.True(t, slices.ContainsFunc(pairs, func(p pair) bool { return p.b.Stats().BytesSpilled == tightPayload-10_000 }))
		for i, p := range pairs {
			expect(t, p.b, content(i+10_000, tightPayload-10_000))
		}
	})
}

func TestSmallReadsDoNotMoveTheRestEachTime(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		p := w.connect()
		send(t, p.a, content(0, payload))
		abort(t, p.a) // which moves the bytes to ordinary memory
		moves := 0
		for read := 0; read+100 <= payload; read += 100 {
			before := engine(p.b).BlockBytes()
			if expect(t, p.b, content(read, 100)); engine(p.b).BlockBytes() != before {
				moves++
			}
		}
		assert.LessOrEqual(t, moves, 3)
	})
}

func TestDialPastTheLastCQIsRefusedAtNoCost(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{MaxCQEntries: 511, Vectors: 1}}.tight(1<<30), func(t *testing.T, w *world) {
		w.tapClient(new(tap)).attr = func(a *ibv.DeviceAttr) { a.MaxCQ = 2 }
		for conns := 0; ; conns++ {
			require.Less(t, conns, 100)
			before, _ := w.client.stack.PinnedMemory()
			if _, err := w.dial(w.client, w.server.addr); err != nil {
				require.ErrorIs(t, err, syscall.ENOBUFS)
				assert.Contains(t, requireAs[*rsock.LimitError](t, err).Limit, "completion queue")
				after, _ := w.client.stack.PinnedMemory()
				assert.Equal(t, before, after)
				assert.Equal(t, 2, w.client.stats().CQs)
				return
			}
		}
	})
}

func TestCreditsFitTheDevicesQueues(t *testing.T) {
	for want, shorten := range map[int]func(*ibv.DeviceAttr){
		8:  func(a *ibv.DeviceAttr) { a.MaxRecvDepth = 8 },
		31: func(a *ibv.DeviceAttr) { a.MaxCQEntries = 63 },
	} {
		simulate(t, oneCQNoSRQ, func(t *testing.T, w *world) {
			w.tapClient(new(tap)).attr = shorten
			r, _, err := w.dialRaw(acceptWith(rawHello.Marshal()))
			require.NoError(t, err)
			assert.Equal(t, want, r.terms.Credits)
		})
	}
}

func TestRNRDelayFallsAgainAsConnectionsEnd(t *testing.T) {
	// Too little memory to back the crowd's floors.
	simulate(t, oneCQ.tight(8<<20), func(t *testing.T, w *world) {
		var delay time.Duration
		tp := w.tapClient(new(tap))
		tp.attr = func(a *ibv.DeviceAttr) { a.Emulated = true }
		tp.connect = func(_ context.Context, params ibv.ConnParams) error { delay = params.RNRDelay; return nil }
		w.connect()
		first := delay
		crowd := w.connectMany(20)
		require.Greater(t, delay, first)
		for _, p := range crowd {
			abort(t, p.a)
		}
		w.connect()
		assert.Equal(t, first, delay)
	})
}
