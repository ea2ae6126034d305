package stream_test

import (
	"fmt"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

// burst has every dialer use its floor while the server is paused, and returns how
// many sends found no receive.
func (w *world) burst(pairs []pair) int64 {
	before := w.client.Counters().RNRs
	w.server.Pause()
	for i, p := range pairs {
		for range 2 {
			send(w.t, p.a, content(i, 1))
		}
	}
	rnrs := w.client.Counters().RNRs - before
	w.server.Resume()
	idle(0)
	for i, p := range pairs {
		for range 2 {
			expect(w.t, p.b, content(i, 1))
		}
		// The reply returns the credits.
		send(w.t, p.b, content(i, 1))
		expect(w.t, p.a, content(i, 1))
	}
	idle(0)
	return rnrs
}

func TestSRQFollowsTheTrafficOfMoreFloorsThanItBacks(t *testing.T) {
	// One CQ however many cores there are, since each keeps a few buffers back.
	simulate(t, setup{fabric: ibvtest.Config{Vectors: 1}}.tight(64<<20), func(t *testing.T, w *world) {
		pairs := w.connectMany(50)
		first := w.server.stats().RecvPoolBytes
		pairs = append(pairs, w.connectMany(250)...)
		assert.LessOrEqual(t, w.server.stats().RecvPoolBytes, first+16*tightStride, "further connections take no buffers")

		require.Positive(t, w.burst(pairs))
		for bursts := 1; w.burst(pairs) > 0; bursts++ {
			require.Less(t, bursts, 5, "the SRQ does not grow")
		}
		assert.Positive(t, w.server.stats().SRQLimits)
		peak := w.server.stats().RecvPoolBytes

		// Posted receives leave an SRQ only by being used.
		idle(time.Minute)
		for range 2 * peak / tightSegment {
			exchange(t, 1, pairs[0])
		}
		idle(time.Minute)
		after := w.server.stats().RecvPoolBytes
		t.Logf("receive pool: %d KiB at first, %d at its peak, %d after", first>>10, peak>>10, after>>10)
		assert.LessOrEqual(t, after, peak/2)
	})
}

func TestPoolsShrinkWhenIdle(t *testing.T) {
	onBothQueues(t, setup{conn: rsock.Config{ReadBuffer: 4 << 20}}, func(t *testing.T, w *world) {
		p := w.connect()
		first := w.client.stats().SendPoolBytes
		w.client.Pause()
		send(t, p.a, content(0, 50*payload))
		w.client.Resume()
		idle(0)
		assert.Greater(t, w.client.stats().SendPoolBytes, 4*first)
		peak := w.server.Counters().PinnedBytes
		expect(t, p.b, content(0, 50*payload))

		idle(5 * time.Second)
		assert.Equal(t, first, w.client.stats().SendPoolBytes)
		assert.LessOrEqual(t, w.server.Counters().PinnedBytes, peak-32*segment)
		exchange(t, 1<<20, p)
	})
}

func TestStalledReadersSpillAndStarveNobody(t *testing.T) {
	for _, noSRQ := range []bool{false, true} {
		t.Run(fmt.Sprint("NoSRQ ", noSRQ), func(t *testing.T) {
			simulate(t, setup{stack: rsock.StackConfig{NoSRQ: noSRQ}, conn: fixedWindow.conn}.tight(16<<20), func(t *testing.T, w *world) {
				stalled, began := w.connectMany(64), time.Now()
				for i, p := range stalled {
					send(t, p.a, content(i, firstWindow))
					require.Zero(t, p.a.Stats().SendWindow)
				}
				exchange(t, 4<<20, w.connect())
				assert.Zero(t, time.Since(began), "nobody waited for a timer")
				if !noSRQ {
					assert.Greater(t, w.server.stats().BytesSpilled, uint64(len(stalled)*firstWindow/2))
				}
				for i, p := range stalled {
					expect(t, p.b, content(i, firstWindow))
				}
			})
		})
	}
}

func TestUnreadLimitNarrowsWindowsUntilBytesAreRead(t *testing.T) {
	const limit, pressed = 1 << 20, 16 << 10
	onBothQueues(t, setup{stack: rsock.StackConfig{UnreadLimit: limit}}.tight(8<<20), func(t *testing.T, w *world) {
		var stalled []pair
		for p := w.connect(); p.a.Stats().SendWindow == firstWindow; p = w.connect() {
			send(t, p.a, content(0, firstWindow))
			idle(0)
			stalled = append(stalled, p)
			require.Less(t, len(stalled), 16, "windows never narrow")
		}
		assert.GreaterOrEqual(t, len(stalled), limit/firstWindow)
		p := w.connect()
		exchange(t, 1<<20, p)
		assert.Equal(t, pressed, p.b.Stats().RecvWindow)

		for _, p := range stalled {
			expect(t, p.b, content(0, firstWindow))
		}
		assert.GreaterOrEqual(t, p.b.Stats().RecvWindow, firstWindow)
	})
}

func TestUnreadLimitBoundsGrownWindows(t *testing.T) {
	const limit = 1 << 20
	simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: limit}}, func(t *testing.T, w *world) {
		pairs, grown := w.connectMany(4), 0
		w.lockstep()
		for _, p := range pairs {
			w.transfer(p, 4<<20, 1<<20)
			grown += p.b.Stats().RecvWindow - firstWindow
		}
		assert.Positive(t, grown)
		assert.LessOrEqual(t, grown, limit)
	})
}

// scarce leaves each host eight send buffers.
var scarce = patient.tight(80 * tightSegment)

// holdBuffers has the client's next n send buffers wait on a port that is down.
func (w *world) holdBuffers(n int) (release func()) {
	peer := w.node(w.stack)
	p := w.link(w.client, peer)
	peer.Inject(peer.addr.Addr(), ibv.EventPortDown)
	send(w.t, p.a, content(0, n*tightPayload))
	return func() { peer.Inject(peer.addr.Addr(), ibv.EventPortUp) }
}

func TestSendBuffersGoToWritersInTurn(t *testing.T) {
	var mu sync.Mutex
	var order []netip.AddrPort
	s := scarce
	s.fabric.Tap = func(m ibvtest.Message) {
		mu.Lock()
		defer mu.Unlock()
		if len(m.Data) == wire.HeaderSize+5000 {
			order = append(order, m.From)
		}
	}
	simulate(t, s, func(t *testing.T, w *world) {
		pairs := w.connectMany(6)
		w.holdBuffers(5)
		w.holdBuffers(2)
		releaseOne := w.holdBuffers(1)
		var want []netip.AddrPort
		for _, i := range []int{3, 0, 5, 1, 4, 2} {
			require.Empty(t, startWrite(pairs[i].a, content(i, 5000)), "there is no buffer")
			want = append(want, addrPort(pairs[i].a.LocalAddr()))
		}
		releaseOne()
		idle(0)
		for i, p := range pairs {
			expect(t, p.b, content(i, 5000))
		}
		assert.Equal(t, want, order)
	})
}

func TestStuckSendPoolStopsNobody(t *testing.T) {
	simulate(t, scarce, func(t *testing.T, w *world) {
		p := w.connect()
		w.holdBuffers(4)
		w.holdBuffers(4)
		began := time.Now()
		exchange(t, 50_000, p)
		assert.Equal(t, 200*time.Millisecond, time.Since(began))

		idle(2 * retries)
		assert.Zero(t, w.client.stats().SendPoolInUse)
		before := p.a.Stats().SegmentsSent
		send(t, p.a, content(0, tightPayload))
		assert.Equal(t, before+1, p.a.Stats().SegmentsSent, "whole segments again")
	})
}
