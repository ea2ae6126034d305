package progress

import (
	"errors"
	"runtime"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEachQueuePairGetsItsRunsInOrder(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.Register(1, r.logAs("a"))
		r.Register(2, r.logAs("b"))
		r.cq.complete(1, 1, 2, 3, 3, 1)
		assert.Equal(t, []string{"polled 6 true", "a 1 2", "b 3", "unclaimed 4 5", "a 6", "dispatched"}, r.takeCalls())
		assert.EqualValues(t, 1, r.Interrupts())
	})
}

func TestUnregisteredHandlerHearsNoMore(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.Register(1, r.logAs("old"))
		r.cq.complete(1)
		r.Unregister(1)
		r.cq.complete(1)
		r.Register(1, r.logAs("new"))
		r.cq.complete(1)
		assert.Subset(t, r.takeCalls(), []string{"old 1", "unclaimed 2", "new 3"})
	})
}

func TestCatchUpEmptiesTheQueue(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.cq.add(make([]uint32, 20*BatchSize+1)...)
		r.CatchUp(len(r.cq.queue))
		assert.Empty(t, r.cq.queue)
		assert.Contains(t, r.takeCalls(), "polled 1 false", "the batch before it was full")
	})
}

func TestCompletionsJustBeforeArmingAreNotStranded(t *testing.T) {
	for _, n := range []int{1, 20 * BatchSize} {
		simulate(t, func(t *testing.T, r *rig) {
			r.cq.onArm = func() error {
				r.cq.onArm = succeed
				r.cq.add(make([]uint32, n)...)
				return nil
			}
			r.cq.complete(1)
			assert.Zero(t, len(r.cq.queue), "of %d", n)
			assert.True(t, r.cq.armed.Load())
		})
	}
}

func TestBacklogIsNotStrandedWhenASpinnerTakesOverAfterArming(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.cq.onArm = func() error {
			r.cq.onArm = succeed
			r.spinning.Store(true)
			return nil
		}
		r.cq.complete(make([]uint32, 20*BatchSize)...)
		require.NotEmpty(t, r.cq.queue, "the poller's goroutine leaves the rest to the spinner")

		r.spinning.Store(false)
		r.EnsureWatched()
		synctest.Wait()
		assert.Zero(t, len(r.cq.queue))
		assert.True(t, r.cq.armed.Load())
	})
}

func TestFailedQueueIsReportedOnceAndLeftAlone(t *testing.T) {
	broken := errors.New("broken")
	fail := func() error { return broken }
	for call, breakIt := range map[string]func(*rig){
		"Poll": func(r *rig) { r.cq.onPoll = fail; r.TryPoll() },
		"Arm":  func(r *rig) { r.cq.onArm = fail; r.cq.Wake() },
		"Wait": func(r *rig) { r.cq.wake <- broken },
	} {
		var cq *fakeCQ
		simulate(t, func(t *testing.T, r *rig) {
			cq = r.cq
			breakIt(r)
			assert.Equal(t, []string{"failed: broken"}, r.takeCalls(), call)
			cq.add(1)
			cq.wake <- broken
			r.TryPoll()
			r.EnsureWatched()
			assert.Empty(t, r.takeCalls(), call)
		})
		assert.True(t, cq.closed.Load(), call)
	}
}

func TestLockInTurnDoesNotOvertake(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	synctest.Test(t, func(t *testing.T) {
		var (
			mu    Mutex
			order []string
		)
		take := func(name string) {
			mu.LockInTurn()
			defer mu.Unlock()
			order = append(order, name)
		}
		mu.Lock()
		go take("waiter")
		for turn := 0; mu.next.TryLock(); turn++ {
			mu.next.Unlock()
			require.Less(t, turn, 10000, "the waiter never takes its place")
			runtime.Gosched()
		}
		mu.Unlock()
		take("holder")
		assert.Equal(t, []string{"waiter", "holder"}, order)
	})
}
