package progress

import (
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// dice may be thrown by many goroutines. A seed fixes the throws, but not who gets each.
type dice struct {
	mu   sync.Mutex
	rand *rand.Rand
}

func (d *dice) throw(sides int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.rand.IntN(sides)
}

func (d *dice) dawdle() error {
	for d.throw(3) == 0 {
		runtime.Gosched()
	}
	return nil
}

// act does one of the things that start or end a way of watching the CQ.
func (r *rig) act(d *dice, c *caller, qp uint32, emulated bool) {
	switch d.throw(6) {
	case 0:
		r.cq.deliver(make([]uint32, d.throw(2*drainRounds*BatchSize))...)
	case 1:
		for range d.throw(3 * floodPieces) {
			r.Copy(nil, nil)
		}
	case 2:
		if r.ExpectAnswer() {
			r.EnsureWatched()
		}
	default:
		policy := spinFor([]time.Duration{-1, 1, 3, 200}[d.throw(4)])
		policy.emulated = emulated
		c.mu.Lock()
		defer c.mu.Unlock()
		go func() { _ = d.dawdle(); r.cq.deliver(qp) }()
		r.Wait(&c.Waiter, &c.mu, &policy)
	}
}

func TestQueueIsAlwaysWatched(t *testing.T) {
	const seeds, rounds = 100, 50
	for seed := range uint64(seeds) {
		simulate(t, func(t *testing.T, r *rig) {
			d := &dice{rand: rand.New(rand.NewPCG(seed, 0))}
			r.cq.onPoll, r.cq.onArm = d.dawdle, d.dawdle
			armedAndEmpty := func() bool { return r.cq.armed.Load() && len(r.cq.queue) == 0 }
			callers := map[uint32]*caller{1: r.caller(1), 2: r.caller(2), 3: r.caller(3)}
			for range rounds {
				var calls sync.WaitGroup
				// Some act at the very moment that the timer fires.
				pause := time.Duration(d.throw(4)) * ArmDelay / 2
				for qp, c := range callers {
					calls.Go(func() { time.Sleep(pause); r.act(d, c, qp, seed%2 == 0) })
				}
				time.Sleep(pause)
				synctest.Wait()
				require.True(t, armedAndEmpty() || r.armDelay.Load() > 0, "seed %d: nothing watches", seed)
				began := time.Now()
				calls.Wait()
				require.LessOrEqual(t, time.Since(began), 2*ArmDelay, "seed %d: a call has waited", seed)
				if len(r.cq.queue) > BatchSize { // leave room for the next round
					time.Sleep(2 * emulatedArmDelay)
				}
			}
			time.Sleep(2 * emulatedArmDelay)
			synctest.Wait()
			require.True(t, armedAndEmpty(), "seed %d", seed)
			require.Zero(t, r.armDelay.Load(), "seed %d: the timer runs on", seed)
			require.False(t, r.flood.on.Load(), "seed %d", seed)
			require.Zero(t, r.urgent.Load()+spinners.Load(), "seed %d", seed)
		})
	}
}
