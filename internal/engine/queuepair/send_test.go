package queuepair

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

func TestShortMessagesArriveAndNeverFillTheQueueUnsignaled(t *testing.T) {
	for _, p := range ibvtest.Personalities() {
		p.Config.MaxDelay = time.Microsecond // so that a slab is read after the post
		t.Run(p.Name, func(t *testing.T) {
			simulate(t, p.Config, func(t *testing.T, w *world) {
				a, b := w.connect()
				depth, sent := a.FreeSlots(), []string{}
				for len(sent) < 3*depth {
					a.do(func() {
						for range min(b.Credits(), depth/2) {
							sent = append(sent, fmt.Sprintf("%0*d", a.MaxShort(), len(sent)))
							a.postShort(sent[len(sent)-1], Send{})
						}
					})
					idle(time.Second)
				}
				assert.Equal(t, sent, b.messages)
				assert.EqualValues(t, len(sent)/(depth/4+1), w.client.Counters().SignaledSends)
				assert.Zero(t, a.deliveries, "none was data")
			})
		})
	}
}

func TestChainSharesADoorbellAndACompletion(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, b := w.connect()
		a.step(func() {
			a.postShort("a", Send{Data: true})
			a.chainBuffers("b", "c", "d", "e")
			assert.Equal(t, InFlight{Signaled: 1, Data: 5, Buffers: 4}, a.InFlight())
		})
		assert.Equal(t, []string{"a", "b", "c", "d", "e"}, b.messages)
		assert.EqualValues(t, 2, w.client.Counters().Doorbells)
		assert.EqualValues(t, 1, a.Counts.Completions)
		assert.Equal(t, 1, a.deliveries)
		assert.Zero(t, a.InFlight())
		assert.Zero(t, a.Pools().Send.Usage().InUse)
	})
}

func TestRefusedChainFailsAndStaysUnconfirmed(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, _ := w.connect()
		a.spy.err = syscall.EIO
		a.step(func() { a.chainBuffers("a", "b") })
		assert.ErrorIs(t, a.Cause().Err(), syscall.EIO)
		assert.Equal(t, InFlight{Data: 2}, a.InFlight())
		assert.Zero(t, a.Pools().Send.Usage().InUse)
	})
}

func TestPostInPlaceThatFaultsChangesNothing(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, b := w.connect()
		free := a.FreeSlots()
		a.step(func() {
			a.spy.err = syscall.EFAULT
			assert.False(t, a.PostInPlace(a.NextShort(1), []byte("lost")))
			assert.Zero(t, a.InFlight())
			assert.Equal(t, free, a.FreeSlots())
			a.spy.err = nil
			a.postShort("next", Send{})
		})
		assert.Equal(t, []string{"next"}, b.messages)
	})
}

func TestOnlyTheFirstFailureConfirmsEarlierSends(t *testing.T) {
	for status, unconfirmed := range map[ibv.Status]int{ibv.StatusRemoteAccess: 3, ibv.StatusFlushed: 4} {
		simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
			a, _ := w.connect()
			w.server.Vanish()
			a.step(func() { a.chainBuffers("a", "b", "c", "d") })
			a.Complete([]ibv.Completion{{ID: a.spy.ids[1], Status: status}, {ID: a.spy.ids[3], Status: ibv.StatusGeneral}})
			idle(0)
			assert.Equal(t, unconfirmed, a.InFlight().Data, status)
			assert.Zero(t, a.Pools().Send.Usage().InUse)
		})
	}
}

func TestCompletionsOfAnEarlierQueuePairAreIgnored(t *testing.T) {
	simulate(t, ibvtest.Config{NoSRQ: true}, func(t *testing.T, w *world) {
		old, _ := w.connect()
		old.step(func() { old.postShort("old", Send{Signaled: true}) })
		old.step(old.Close)
		a, _ := w.connect()
		a.step(func() { a.postShort("new", Send{Data: true}) })
		a.Complete([]ibv.Completion{{ID: old.spy.ids[0]}, {ID: old.spy.ids[0], Status: ibv.StatusFlushed}, {ID: 1, Op: ibv.OpRecv}})
		assert.Equal(t, 1, a.InFlight().Data)
		assert.Empty(t, a.calls)
	})
}

func TestOneProbeFindsAPeerGone(t *testing.T) {
	simulate(t, ibvtest.Config{}, func(t *testing.T, w *world) {
		a, _ := w.connect()
		w.server.Vanish()
		a.step(a.Probe)
		a.step(a.Probe)
		idle(time.Second)
		assert.EqualValues(t, 1, w.client.stats().Probes)
		assert.ErrorIs(t, a.Cause().Err(), syscall.ETIMEDOUT)
	})
}
