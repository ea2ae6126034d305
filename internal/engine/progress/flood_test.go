package progress

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startFlood returns with QP 1's call asleep, arming put off, and the last Arm used up.
func (r *rig) startFlood(t *testing.T) (woken chan bool) {
	r.spinAndSucceed(t, 1)
	woken = r.sleep(1)
	for range 2*floodPieces + 1 {
		r.Tend()
	}
	r.cq.complete(0)
	require.False(t, r.cq.armed.Load())
	return woken
}

func (r *rig) sleep(qp uint32) (woken chan bool) {
	c := r.caller(qp)
	c.brief, woken = true, make(chan bool, 1)
	go func() { woken <- c.wait(SpinPolicy{}) }()
	synctest.Wait()
	return woken
}

func TestLongCallLetsABriefOnePass(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	simulate(t, func(t *testing.T, r *rig) {
		woken := r.sleep(1)
		r.cq.add(1)
		into := make([]byte, 3)
		n, ok := r.Copy(into, []byte("abcd"))
		assert.Equal(t, []any{3, true, "abc"}, []any{n, ok, string(into)})
		assert.False(t, r.hurried.Load(), "the call has had its turn")
		assert.True(t, <-woken)
	})
}

func TestFloodNeedsNoInterrupts(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		woken := r.startFlood(t)
		for range 10 {
			time.Sleep(ArmDelay / 2)
			r.Tend()
		}
		r.cq.add(1)
		r.Tend()
		assert.True(t, <-woken)
		assert.False(t, r.cq.armed.Load())
	})
}

func TestQueueIsArmedOnceAFloodEnds(t *testing.T) {
	for name, end := range map[string]func(*rig){
		"it dries up":              func(*rig) { time.Sleep(2 * ArmDelay) },
		"its caller goes to sleep": func(r *rig) { r.sleep(2) },
		"an answer is due": func(r *rig) {
			if r.ExpectAnswer() {
				r.EnsureWatched()
			}
		},
	} {
		simulate(t, func(t *testing.T, r *rig) {
			r.startFlood(t)
			end(r)
			synctest.Wait()
			assert.True(t, r.cq.armed.Load(), name)
			r.cq.complete(1, 2)
		})
	}
}

func TestSlowPiecesMakeNoFlood(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.spinAndSucceed(t, 1)
		for range 4 * floodPieces {
			time.Sleep(2 * floodTime / floodPieces)
			r.Tend()
			require.False(t, r.flood.on.Load())
		}
	})
}

func TestFloodThatBeginsWithTheLastPieceEnds(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.spinAndSucceed(t, 1)
		woken := r.sleep(1)
		time.Sleep(time.Second)
		for range 2 * floodPieces {
			r.Tend()
		}
		require.True(t, r.flood.on.Load())
		time.Sleep(time.Second)

		r.cq.add(2)
		r.caller(2).wait(spinFor(100))
		r.cq.complete(0)
		assert.True(t, r.cq.armed.Load(), "one spin puts off nothing while a call sleeps")
		r.cq.complete(1)
		<-woken
	})
}

func TestCopyAfterCloseStartsNoTimer(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.spinAndSucceed(t, 1)
		time.Sleep(time.Second)
		r.Close()
		for range 3 * floodPieces {
			r.Copy(nil, nil)
		}
		time.Sleep(time.Second)
		assert.True(t, r.attended.Load(), "a timer has fired")
	})
}
