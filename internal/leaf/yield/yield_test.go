package yield

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// A machine's yields take whatever the test says.
type machine struct {
	guard
	clock, cost time.Duration
}

func newMachine() *machine {
	m := new(machine)
	m.yield, m.now = func() { m.clock += m.cost }, func() time.Duration { return m.clock }
	return m
}

func (m *machine) yieldFor(cost time.Duration) Outcome {
	m.cost = cost
	return m.try()
}

func TestOutcomeFollowsTheTimeAway(t *testing.T) {
	for cost, want := range map[time.Duration]Outcome{0: Yielded, brief: Yielded, slow - 1: Displaced, slow: Crowded} {
		assert.Equal(t, want, newMachine().yieldFor(cost), cost)
	}
}

func TestSlowYieldsPauseYieldingEverLonger(t *testing.T) {
	for _, cost := range []time.Duration{3 * time.Millisecond, time.Hour} {
		m := newMachine()
		for range 2 {
			for range maxDebt / maxCharge {
				assert.Equal(t, Crowded, m.yieldFor(cost))
			}
			for _, factor := range []time.Duration{2, 4, 8, 16, 32, 64, 128, 256, 256} {
				assert.Equal(t, Crowded, m.yieldFor(cost))
				m.clock += min(factor*cost, longestPause) - 1
				assert.Equal(t, Paused, m.yieldFor(cost))
				m.clock++
			}
			for range 4*maxDebt/brief + 1 {
				m.yieldFor(brief)
			}
		}
	}
}

func TestHiccupsPauseNothing(t *testing.T) {
	m := newMachine()
	for range 100 {
		assert.Equal(t, Crowded, m.yieldFor(time.Second))
		for range 4 * maxCharge / brief {
			assert.Equal(t, Yielded, m.yieldFor(brief))
		}
	}
}

func TestProcessorRunsTheGoroutineBehind(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var ran atomic.Bool
	go ran.Store(true)
	for turn := 0; turn < 100 && !ran.Load(); turn++ {
		Processor()
	}
	assert.True(t, ran.Load())
}
