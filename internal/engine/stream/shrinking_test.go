package stream_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

// rawStalled returns a connection whose window has just grown, because its
// reader stopped after one byte of the first.
func (w *world) rawStalled() (*rawPeer, *rsock.Conn) {
	r, c := w.rawOpen(rawHello)
	startRead(c)
	w.server.Pause()
	require.True(w.t, r.sendMany(firstWindow))
	w.server.Resume()
	idle(100 * time.Millisecond)
	require.Equal(w.t, 4*firstWindow, c.Stats().RecvWindow)
	return r, c
}

// rawBusy returns a connection whose window has just grown for a reader that keeps up.
func (w *world) rawBusy() (*rawPeer, *rsock.Conn) {
	r, c := w.rawOpen(rawHello)
	r.sendBlocked(c)
	expect(w.t, c, []byte{0})
	require.Equal(w.t, 4*firstWindow, c.Stats().RecvWindow)
	return r, c
}

func TestStalledWindowsGiveWayOnlyWhenTheirOwnBudgetRunsShort(t *testing.T) {
	simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: 16 * firstWindow}}, func(t *testing.T, w *world) {
		_, first := w.rawStalled()
		_, busy := w.rawBusy()
		idle(200 * time.Millisecond)
		require.Equal(t, 4*firstWindow, first.Stats().RecvWindow)

		w.rawStalled()
		idle(200 * time.Millisecond)
		assert.Less(t, first.Stats().RecvWindow, 2*firstWindow)
		assert.Equal(t, 4*firstWindow, busy.Stats().RecvWindow)
	})
}

func TestWindowInUseKeepsItsSizeWhileBudgetIsShort(t *testing.T) {
	simulate(t, setup{stack: rsock.StackConfig{UnreadLimit: 8 * firstWindow}}, func(t *testing.T, w *world) {
		r, c := w.rawBusy()
		for range 5 {
			r.carryHalf(c)
			idle(50 * time.Millisecond)
			require.Equal(t, 4*firstWindow, c.Stats().RecvWindow)
		}
		idle(50 * time.Millisecond)
		assert.Equal(t, firstWindow, c.Stats().RecvWindow)
	})
}

func TestEachBudgetGetsBackWhatAWindowTookOfIt(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawStalled()
		expect(t, c, make([]byte, firstWindow-1))
		r.sendBlocked(c)
		expect(t, c, []byte{0})
		inUse := func() []int64 { return []int64{w.server.grownWindows(), w.server.stalledWindows()} }
		require.Equal(t, []int64{maxWindow - firstWindow, 3 * firstWindow}, inUse())

		require.True(t, r.sendMany(2*firstWindow))
		require.NoError(t, r.endpoint.Disconnect())
		idle(0)
		expect(t, c, make([]byte, 2*firstWindow))
		assert.Equal(t, []int64{0, 0}, inUse())
	})
}

func TestWindowEarnsEachNewSizeAfresh(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawOpen(rawHello)
		require.True(t, r.sendMany(firstWindow)) // with no Read under way
		expect(t, c, make([]byte, firstWindow))
		require.Equal(t, 4*firstWindow, c.Stats().RecvWindow, "one stall")

		r.sendBlocked(c)
		idle(2 * time.Second)
		expect(t, c, []byte{0})
		assert.Equal(t, firstWindow+1, c.Stats().RecvWindow, "a stall from before it shrank")
	})
}

func TestNextRetractionWaitsForTheAnswerToTheLast(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		r, c := w.rawBusy()
		retracts := func() bool {
			r.heard = nil
			idle(2 * time.Second)
			r.poll()
			return slices.ContainsFunc(r.heard, func(h wire.Header) bool { return h.Flags&stream.FlagRetract != 0 })
		}
		require.True(t, retracts())
		r.sendBlocked(c)
		expect(t, c, []byte{0})
		require.Equal(t, 4*firstWindow, c.Stats().RecvWindow)
		require.False(t, retracts(), "the answer would be taken for both")

		r.send(wire.Header{Type: stream.MsgUpdate, Flags: stream.FlagRetracted}, nil)
		assert.True(t, retracts())
	})
}
