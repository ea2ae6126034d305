package progress

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/cpushare"
	"github.com/rsock-go/rnet/internal/leaf/yield"
)

// spinFor has room for two spinners. While a bubble's clock stands still, a spin
// ends after one poll for each nanosecond.
func spinFor(d time.Duration) SpinPolicy { return spinWith(d, cpushare.Share{Processors: 4, Cores: 4}) }

func spinWith(d time.Duration, share cpushare.Share) SpinPolicy {
	return NewSpinPolicy(d, &ibv.DeviceAttr{}, cpushare.NewGauge(func() cpushare.Share { return share }))
}

// spinAndSucceed returns with arming put off, and the last Arm used up.
func (r *rig) spinAndSucceed(t *testing.T, times int) {
	c := r.caller(9)
	for range times {
		r.cq.add(9)
		require.False(t, c.wait(spinFor(100)), "slept")
	}
	r.cq.complete(0)
	require.False(t, r.cq.armed.Load())
}

// pollsInVain counts those of a wait of QP 1 before it sleeps.
func (r *rig) pollsInVain(c *caller, policy SpinPolicy) int {
	before := r.cq.polls.Load()
	go c.wait(policy)
	time.Sleep(time.Second)
	defer r.cq.complete(1)
	return int(r.cq.polls.Load() - before)
}

func TestWaitSleepsUntilWake(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		c, slept := r.caller(1), make(chan bool, 1)
		assert.False(t, r.Wake(&c.Waiter, false), "nobody waits yet")
		go func() { slept <- c.wait(spinFor(100)) }()
		synctest.Wait()
		r.cq.complete(2)
		assert.Empty(t, slept)
		assert.True(t, c.Waiting())
		r.cq.complete(1)
		assert.True(t, <-slept)
		assert.False(t, c.Waiting())
		r.spinAndSucceed(t, 1) // so the call is urgent no longer
	})
}

func TestArmingIsPutOffWhileSpinsSucceed(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		for range 5 {
			r.spinAndSucceed(t, 1)
			time.Sleep(ArmDelay)
			synctest.Wait()
			assert.False(t, r.cq.armed.Load())
		}
		time.Sleep(ArmDelay)
		synctest.Wait()
		assert.True(t, r.cq.armed.Load())
		assert.Empty(t, r.cq.queue)
	})
}

func TestArmingIsNotPutOffForTheUrgent(t *testing.T) {
	for name, urge := range map[string]func(*rig){
		"a handler":       func(r *rig) { r.AddUrgent(); r.EnsureWatched() },
		"a sleeping call": func(r *rig) { go r.caller(1).wait(SpinPolicy{}) },
	} {
		simulate(t, func(t *testing.T, r *rig) {
			r.spinAndSucceed(t, SoloStreak)
			urge(r)
			synctest.Wait()
			assert.True(t, r.cq.armed.Load(), name)
			r.cq.complete(1)
		})
	}
}

func TestLongStreakTakesTheUrgentToBeIdle(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.AddUrgent()
		r.spinAndSucceed(t, SoloStreak)
	})
}

func TestSpinEndsWhenItsTimeIsUsedUp(t *testing.T) {
	for _, c := range []struct {
		spinTime, perPoll time.Duration
		want              int
	}{
		{-1, time.Microsecond, 1},
		{50 * time.Microsecond, time.Microsecond, 80},
		{0, time.Microsecond, shortPolls + 112},
		{0, 100 * time.Nanosecond, shortPolls + 1008},
	} {
		simulate(t, func(t *testing.T, r *rig) {
			r.cq.onPoll = func() error { time.Sleep(c.perPoll); return nil }
			assert.Equal(t, c.want, r.pollsInVain(r.caller(1), spinFor(c.spinTime)), "%+v", c)
			time.Sleep(time.Second)
		})
	}
}

func TestSpinsInVainBecomeRare(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		c, spun := r.caller(1), []int{}
		for wait := range 600 {
			if r.pollsInVain(c, spinFor(100)) > 1 {
				spun = append(spun, wait)
			}
		}
		assert.Equal(t, []int{0, 1, 5, 21, 85, 341, 597}, spun)
	})
}

func TestSpinsThatSucceedMakeUpForMisses(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		c := r.caller(1)
		for range 5 {
			assert.Greater(t, r.pollsInVain(c, spinFor(100)), 1)
			for range 2 {
				r.cq.add(1)
				c.wait(spinFor(100))
			}
		}
	})
}

func TestSpinnerGivesWayToACallThatItWakes(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		go r.caller(2).wait(SpinPolicy{})
		synctest.Wait()
		r.cq.add(2)
		assert.Equal(t, 1, r.pollsInVain(r.caller(1), spinFor(100)))
	})
}

func TestOneCallSpinsOnAQueueAndFewInTheProcess(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		policy, others := spinFor(100), new([2]Poller)
		defer spinners.Store(0)
		assert.True(t, others[0].startSpinning(policy.cpu.Share()))
		assert.False(t, others[0].startSpinning(policy.cpu.Share()))
		assert.True(t, others[1].startSpinning(policy.cpu.Share()))
		assert.Equal(t, 1, r.pollsInVain(r.caller(1), policy))
		assert.EqualValues(t, 2, spinners.Load())
	})
}

func TestSpinnersFollowTheShareOfCPU(t *testing.T) {
	for share, want := range map[cpushare.Share]int32{
		{Processors: 1, Cores: 1}: 1, {Processors: 8, Cores: 1}: 1, {Processors: 1, Cores: 64}: 1,
		{Processors: 8, Cores: 4}: 2, {Processors: 8, Cores: 64}: 4,
		{Processors: 64, Cores: 64, Quota: 0.5}: 1, {Processors: 64, Cores: 64, Quota: 5.5}: 3,
	} {
		assert.Equal(t, want, maxSpinners(&share), "%+v", share)
	}
}

func TestLongSpinsTakeATenthOfAQuota(t *testing.T) {
	for _, c := range []struct {
		spinTime time.Duration
		quota    float64
		want     time.Duration
	}{{0, 0, 2 * time.Second}, {time.Millisecond, 1, 2 * time.Second}, {0, 1, 210 * time.Millisecond}, {0, 0.5, 105 * time.Millisecond}} {
		synctest.Test(t, func(t *testing.T) {
			rationedUntil.Store(0)
			defer rationedUntil.Store(0)
			policy, spun := spinWith(c.spinTime, cpushare.Share{Processors: 2, Cores: 8, Quota: c.quota}), time.Duration(0)
			for range 2 * time.Second / defaultSpinTime {
				start := time.Now()
				time.Sleep(defaultSpinTime)
				if share := policy.cpu.Share(); !policy.rationed(share, start) {
					policy.charge(share, start)
					spun += defaultSpinTime
				}
			}
			assert.InDelta(t, c.want, spun, float64(time.Millisecond), "%+v", c)
		})
	}
}

func TestRationedSpinHasOnlyItsShortPart(t *testing.T) {
	defer rationedUntil.Store(0)
	simulate(t, func(t *testing.T, r *rig) {
		c, policy := r.caller(1), spinWith(0, cpushare.Share{Processors: 2, Cores: 8, Quota: 1})
		for range 5 {
			rationedUntil.Store(time.Now().Add(time.Second).UnixNano())
			assert.Equal(t, shortPolls, r.pollsInVain(c, policy))
		}
	})
}

func TestRationSurvivesAStepOfTheClock(t *testing.T) {
	defer rationedUntil.Store(0)
	policy := spinWith(0, cpushare.Share{Processors: 2, Cores: 8, Quota: 0.001})
	for _, step := range []time.Duration{-time.Hour, time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			rationedUntil.Store(time.Now().Add(-step).UnixNano())
			start, share := time.Now(), policy.cpu.Share()
			assert.False(t, policy.rationed(share, start), step)
			time.Sleep(time.Millisecond)
			policy.charge(share, start)
			assert.True(t, policy.rationed(share, time.Now()), step)
		})
	}
}

func TestEverySpinTimeIsKept(t *testing.T) {
	for spinTime := time.Nanosecond; spinTime <= 100*time.Millisecond; spinTime *= 10 {
		for _, attr := range []ibv.DeviceAttr{{}, {Emulated: true}, {PeerSharesCores: true}} {
			simulate(t, func(t *testing.T, r *rig) {
				policy, perPoll := spinFor(spinTime), max(spinTime/(4*shortPolls), 1)
				policy.emulated, policy.peerSharesCores = attr.Emulated, attr.PeerSharesCores
				r.cq.onPoll = func() error { time.Sleep(perPoll); return nil }
				polls, want := r.pollsInVain(r.caller(1), policy), int(spinTime/perPoll)
				assert.GreaterOrEqual(t, polls, want-1, spinTime)
				assert.LessOrEqual(t, polls, want+min(want, shortPolls)+2*pollsPerClock, spinTime)
				time.Sleep(time.Second)
			})
		}
	}
}

func TestSpinEndsWhenAnOfferedCoreIsKept(t *testing.T) {
	defer func(real func() yield.Outcome) { offerCore = real }(offerCore)
	for _, c := range []struct {
		outcome     yield.Outcome
		brief, ends bool
	}{{yield.Crowded, true, true}, {yield.Displaced, false, true}, {yield.Displaced, true, false}, {yield.Paused, false, false}} {
		simulate(t, func(t *testing.T, r *rig) {
			caller, policy := r.caller(1), spinFor(1000)
			policy.peerSharesCores = true
			caller.Waiter.brief.Store(c.brief)
			offerCore = func() yield.Outcome { return c.outcome }
			assert.Equal(t, c.ends, r.pollsInVain(caller, policy) == pollsPerClock+1, "%+v", c)
		})
	}
}

func TestSpinnerThatSharesItsPeersCoreOffersItAtOnce(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		c, policy := r.caller(1), spinFor(0)
		policy.peerSharesCores = true
		defer func(real func() yield.Outcome) { offerCore = real }(offerCore)
		offerCore = func() yield.Outcome { r.cq.add(1); return yield.Yielded }
		var patient []int
		for wait := range 70 {
			before := r.cq.polls.Load()
			require.False(t, c.wait(policy), "slept")
			if r.cq.polls.Load()-before > 2 {
				patient = append(patient, wait)
			}
		}
		assert.Equal(t, []int{0, 1, 2, 3, 4, 5, 6, 7, 32, 64}, patient)
	})
}

func TestOffersOfTheCoreInVainBecomeRare(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		c, policy, offers := r.caller(1), spinFor(0), 0
		policy.peerSharesCores = true
		defer func(real func() yield.Outcome) { offerCore = real }(offerCore)
		offerCore = func() yield.Outcome { offers++; return yield.Yielded }
		r.cq.onPoll = func() error {
			if r.cq.polls.Load()%(2*shortPolls) == 0 {
				r.cq.add(1)
			}
			return nil
		}
		for range 100 {
			require.False(t, c.wait(policy), "slept")
		}
		assert.Equal(t, 5*offersInARow, offers)
	})
}

func TestSoleProcessorSpinsUntilItIsDueToSleep(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	defer pollsAwake.Store(0)
	simulate(t, func(t *testing.T, r *rig) {
		c, slept := r.caller(1), make(chan bool, 1)
		wait := func() { slept <- c.wait(spinWith(time.Second, cpushare.Share{Processors: 1, Cores: 2})) }

		pollsAwake.Store(pollsPerSleep - 1)
		go wait()
		for turn := 0; spinners.Load() == 0; turn++ {
			require.Less(t, turn, 10000, "the call never spins")
			runtime.Gosched()
		}
		r.cq.complete(1)
		require.False(t, <-slept)
		require.GreaterOrEqual(t, pollsAwake.Load(), int64(pollsPerSleep))

		go wait()
		for range 100 {
			runtime.Gosched()
			assert.Zero(t, spinners.Load())
		}
		synctest.Wait()
		assert.Zero(t, pollsAwake.Load(), "the call went to sleep")
		r.cq.complete(1)
		require.True(t, <-slept)
	})
}
