package queuepair

import (
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/failure"
)

var ending = []string{"draining", "ended", "released"}

func TestOwnerHearsEachStateOnceAndInOrder(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, b := w.connect()
		a.step(func() { a.postShort("last", Send{Signaled: true}) })
		a.step(func() { a.Close(); a.Fail(os.ErrInvalid) })
		a.step(func() { assert.False(t, a.Establish()) })
		assert.Equal(t, ending, a.calls)
		assert.Equal(t, append([]string{"message"}, ending...), b.calls)
		assert.ErrorIs(t, a.Cause().Err(), net.ErrClosed)
		assert.ErrorIs(t, b.Cause().Err(), syscall.ECONNRESET)
	})
}

func TestDrainingTakesInWhatHasArrived(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, b := w.connect()
		w.server.Pause()
		defer w.server.Resume()
		a.step(func() { a.postShort("late", Send{}) })
		b.step(b.Close)
		assert.Equal(t, []string{"draining", "message", "ended", "released"}, b.calls)
	})
}

func TestCloseAwaitsAnAnswerOnlyIfSendsAreNotAcknowledged(t *testing.T) {
	for iWARP, want := range map[bool]State{false: Ended, true: Draining} {
		simulate(t, ibvtest.Config{IWARP: iWARP}, func(t *testing.T, w *world) {
			a, _ := w.connect()
			w.client.Pause()
			a.step(a.Close)
			assert.Equal(t, want, a.State())
			w.client.Resume()
			idle(0)
			assert.Equal(t, ending, a.calls)
		})
	}
}

func TestNothingFollowsABadMessage(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, b := w.connect()
		b.verdict = os.ErrInvalid
		a.step(func() { a.chainBuffers("bad", "next") })
		assert.Equal(t, []string{"bad"}, b.messages)
		assert.Equal(t, &failure.ProtocolError{Err: os.ErrInvalid}, b.Cause().Err())
	})
}

func TestSetupOutlastsAVagueSymptomAndHoldsUpTheTeardown(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, done := w.dialer(), make(chan error, 1)
		go func() {
			_, err := a.Connect(t.Context(), nil)
			done <- err
		}()
		idle(0)
		a.step(func() { a.Fail(&ibv.StatusError{Status: ibv.StatusFlushed}) })
		assert.Empty(t, done)
		a.step(func() { a.Fail(os.ErrInvalid) })
		assert.Len(t, done, 1)
		assert.Equal(t, []string{"draining"}, a.calls)
		assert.Equal(t, os.ErrInvalid, a.EndSetup(<-done))
		idle(0)
		assert.Equal(t, ending, a.calls)
	})
}

func TestCreateThatFailsAtAnyCallKeepsNothing(t *testing.T) {
	for _, cfg := range []ibvtest.Config{{}, {NoSRQ: true, MaxInline: -1}} {
		for call, reached := 1, true; reached; call++ {
			simulate(t, cfg, func(t *testing.T, w *world) {
				endpoint, before := w.resolve(), w.client.Counters().Calls
				w.client.FailCall(call)
				a, err := w.create(w.client, endpoint)
				idle(0)
				reached = w.client.Counters().Calls-before >= int64(call)
				if w.client.FailCall(0); err == nil {
					_ = a.EndSetup(os.ErrInvalid)
				} else {
					assert.ErrorIs(t, err, syscall.EIO)
				}
				idle(time.Second)
				assert.Zero(t, w.client.pinned.Used(), "call %d", call)
				w.connect()
			})
		}
	}
}

func TestAdmissionStopsAtEachLimitUntilOneLeaves(t *testing.T) {
	for limit, cfg := range map[string]ibvtest.Config{
		"queue pairs (sim0 has 3)": {MaxQP: 3},
		"registered memory":        {Memlock: 2 << 20},
	} {
		simulate(t, cfg, func(t *testing.T, w *world) {
			first, _ := w.connect()
			var err error
			for err == nil {
				var e *end
				if e, err = w.create(w.client, w.resolve()); err == nil {
					assert.NoError(t, e.EndSetup(nil))
				}
			}
			assert.ErrorIs(t, err, syscall.ENOBUFS)
			assert.ErrorContains(t, err, limit)
			assert.Empty(t, first.calls)
			first.step(first.Close)
			w.connect()
		})
	}
}

func TestFullCompletionQueueGetsAnother(t *testing.T) {
	simulate(t, ibvtest.Config{MaxCQEntries: 255}, func(t *testing.T, w *world) {
		a, _ := w.connect()
		for range (a.Sizes().CQEntries-a.Sizes().MaxSRQDepth)/a.FreeSlots() - 1 {
			w.connect()
		}
		a.step(a.Close)
		w.connect()
		assert.Equal(t, 1, w.client.stats().CQs)
		w.connect()
		assert.Equal(t, 2, w.client.stats().CQs)
	})
}

func TestEverythingIsGivenBack(t *testing.T) {
	simulate(t, ibvtest.Config{NoSRQ: true, MaxInline: -1}, func(t *testing.T, w *world) {
		a, _ := w.connect()
		other, _ := w.connect()
		w.server.Vanish()
		a.step(func() { a.chainBuffers("a", "b"); a.MarkStalled() })
		assert.True(t, other.PeerHostStalled())
		a.step(a.Close)
		assert.False(t, other.PeerHostStalled())
		assert.Equal(t, []*QueuePair{&other.QueuePair}, w.client.devices.QueuePairs())
		other.step(other.Close)
		pools := a.Pools()
		assert.Equal(t, []int{0, 0, 0}, []int{pools.Send.Usage().InUse, pools.Recv.Usage().InUse, pools.Slabs.Usage().InUse})
		assert.NotZero(t, w.client.Counters().PinnedBytes, "the device lingers")
		idle(lingerTime)
		assert.Zero(t, w.client.Counters().PinnedBytes)
		assert.Equal(t, a.Counts.Completions+other.Counts.Completions, w.client.stats().Completions)
	})
}

func TestDeviceFaultEndsEveryQueuePairAndIsNamed(t *testing.T) {
	for _, fault := range []ibv.EventType{ibv.EventDeviceFatal, ibv.EventDeviceRemoved, ibv.EventCQError, ibv.EventPortDown} {
		simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
			a, _ := w.connect()
			other, _ := w.connect()
			w.client.Inject(clientIP, fault)
			idle(time.Second)
			for _, e := range []*end{a, other} {
				assert.Equal(t, ending, e.calls)
				assert.ErrorContains(t, e.Cause().Err(), fault.String())
			}
		})
	}
}

func TestClosedDevicesEndAllAndAdmitNone(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, _ := w.connect()
		w.client.devices.Close()
		assert.Zero(t, w.client.pinned.Used())
		_, err := w.create(w.client, w.resolve())
		require.ErrorIs(t, err, net.ErrClosed)
		idle(0)
		assert.Equal(t, ending, a.calls)
	})
}

// failThenDisconnect has a send fail, and the disconnect come before anything else runs.
func (e *end) failThenDisconnect(status ibv.Status) {
	e.do(func() {
		e.requestFailed(&ibv.Completion{ID: sendBit, Status: status})
		e.Fail(&ibv.EventError{Event: ibv.Event{Type: ibv.EventDisconnected}})
	})
}

func TestOnlyFaultsAreCountedByTheirStatus(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		left, peer := w.connect()
		failed, _ := w.connect()
		peer.step(peer.Close)
		require.ErrorIs(t, peer.Cause().Err(), net.ErrClosed)
		left.failThenDisconnect(ibv.StatusRetryExceeded)
		assert.Equal(t, map[string]uint64{"work request flushed": 1}, w.client.stats().FailedCompletions)
		failed.failThenDisconnect(ibv.StatusRetryExceeded)
		assert.EqualValues(t, 1, w.client.stats().FailedCompletions["transport retries exceeded"])
	})
}

func TestEndedQueuePairIsNoLongerUrgent(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, _ := w.connect()
		a.step(func() {
			a.SetUrgent(true)
			a.Close()
		})
		a.do(func() { assert.False(t, a.urgent, "its CQ would be armed for every message") })
	})
}
