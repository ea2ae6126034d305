package stream_test

import (
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/rsock"
)

// oneCQ puts all of a host's connections on one CQ, however many cores there are.
var (
	oneCQ      = setup{fabric: ibvtest.Config{Vectors: 1}}
	oneCQNoSRQ = setup{fabric: oneCQ.fabric, stack: rsock.StackConfig{NoSRQ: true}}
)

// spinPolls is how many polls a spin that does not pay makes.
const spinPolls = 5000

func (w *world) connectSpinner() pair {
	p := w.connect()
	engine(p.a).SpinFor(spinPolls)
	return p
}

// paySpins has n reads by the client find their byte by spinning, and returns
// how often it armed its CQ meanwhile. No time passes.
func (w *world) paySpins(p pair, n int) (arms int64) {
	before := w.client.Counters().Arms
	for range n {
		w.client.Pause()
		send(w.t, p.b, content(0, 1))
		expect(w.t, p.a, content(0, 1))
		w.client.Resume()
		idle(0)
	}
	return w.client.Counters().Arms - before
}

// requireWokenAtOnce sends the byte that a read waits for, and lets no time pass.
func requireWokenAtOnce(t *testing.T, p pair, read <-chan error) {
	t.Helper()
	send(t, p.b, content(0, 1))
	idle(0)
	require.Len(t, read, 1, "the read waits for a timer")
	require.NoError(t, <-read)
}

func TestCQStaysUnarmedOnlyWhileSpinsPay(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		p := w.connectSpinner()
		for range 2 {
			before := w.client.Counters().Arms
			for range 10 {
				w.paySpins(p, 1)
				idle(progress.ArmDelay * 3 / 4)
			}
			assert.Equal(t, before, w.client.Counters().Arms)

			send(t, p.b, content(0, 1))
			idle(2 * progress.ArmDelay)
			require.Equal(t, 1, p.a.Stats().Unread, "the spinner never came back")
			expect(t, p.a, content(0, 1))
		}
	})
}

func TestSleepingReadDoesNotWaitForASpinnersReturn(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		p, other := w.connectSpinner(), w.connect()
		read := startRead(other.a)
		w.paySpins(p, progress.SoloStreak-1)
		requireWokenAtOnce(t, other, read)

		assert.Zero(t, w.paySpins(p, 2), "nobody sleeps any more")
		requireWokenAtOnce(t, other, startRead(other.a))
		assert.EqualValues(t, 2, other.a.Stats().Wakeups)
		assert.Zero(t, p.a.Stats().Wakeups)
	})
}

func TestIdleSleepersCostALoneSpinnerNoInterrupts(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		p, other := w.connectSpinner(), w.connect()
		read := startRead(other.a)
		w.paySpins(p, progress.SoloStreak-1)
		assert.Zero(t, w.paySpins(p, 100))

		send(t, other.b, content(0, 1))
		idle(2 * progress.ArmDelay)
		require.Len(t, read, 1)
	})
}

func TestSpinnerIsNoLongerAloneOnceAnotherCallStirs(t *testing.T) {
	for name, stir := range map[string]func(w *world, spinner, sleeper, fresh pair){
		"goes to sleep":    func(_ *world, _, _, fresh pair) { startRead(fresh.a) },
		"is due an answer": func(w *world, _, sleeper, _ pair) { send(w.t, sleeper.a, content(0, 1)) },
		"is woken": func(w *world, spinner, sleeper, _ pair) {
			send(w.t, sleeper.b, content(0, 1))
			w.paySpins(spinner, 1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, oneCQ, func(t *testing.T, w *world) {
				p, others := w.connectSpinner(), w.connectMany(3)
				read := startRead(others[0].a)
				startRead(others[1].a)
				w.paySpins(p, 2*progress.SoloStreak)
				stir(w, p, others[1], others[2])
				requireWokenAtOnce(t, others[0], read)
			})
		})
	}
}

func TestAnswerToAWriteAtOnceDoesNotWaitForASpinnersReturn(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		tp := w.tapClient(new(tap))
		p := w.connectSpinner()
		tp.direct = true
		other := w.connect()
		read := startRead(other.a)
		w.paySpins(p, 2*progress.SoloStreak)

		var free atomic.Pointer[stream.Stream]
		free.Store(engine(other.a))
		sent, _ := engine(other.a).WriteAtOnce(content(0, 1), &free)
		require.True(t, sent)
		requireWokenAtOnce(t, other, read)
	})
}

func TestCoalescedWriteDoesNotWaitForASpinnersReturn(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		p := w.connectSpinner()
		require.Zero(t, w.paySpins(p, 1))
		send(t, p.a, content(0, 2000)) // signaled, and nobody looks for its completion
		send(t, p.a, content(2000, 10))
		idle(0)
		require.Equal(t, 2010, p.b.Stats().Unread)
		assert.Zero(t, w.paySpins(p, 2), "nothing is coalesced any more")
	})
}

func TestHandshakeDoesNotWaitForASpinnersReturn(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		p, began := w.connectSpinner(), time.Now()
		require.Zero(t, w.paySpins(p, 1))
		w.link(w.server, w.client)
		assert.Zero(t, time.Since(began))
		assert.Zero(t, w.paySpins(p, 2), "the handshake is over")
	})
}

func TestSleeperIsServedFromBehindALongBacklog(t *testing.T) {
	simulate(t, oneCQNoSRQ, func(t *testing.T, w *world) {
		p, busy, last := w.connectSpinner(), w.connectMany(30), w.connect()
		require.Zero(t, w.paySpins(p, 1))
		for _, p := range busy {
			for range 10 {
				send(t, p.b, content(0, 1))
			}
		}
		send(t, last.b, content(0, 1))
		require.Len(t, startRead(last.a), 1, "what was there before the CQ was armed brings no interrupt")
	})
}

func TestCQThatCannotBeArmedEndsItsConnections(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		p := w.connectSpinner()
		require.Zero(t, w.paySpins(p, 1))
		w.client.FailCall(1)
		idle(2 * progress.ArmDelay)
		read := startRead(p.a)
		require.Len(t, read, 1)
		assert.Equal(t, ibv.EventCQError, requireAs[*ibv.EventError](t, <-read).Type)
	})
}

func TestCQThatCannotBeWaitedOnEndsItsConnections(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		tp := w.tapClient(new(tap))
		read := startRead(w.connect().a)
		tp.failWait(syscall.EIO)
		idle(0)
		require.Len(t, read, 1)
		assert.Equal(t, ibv.EventCQError, requireAs[*ibv.EventError](t, <-read).Type)
	})
}

// pollsUntilAsleep starts a read that finds nothing, and counts the client's polls.
func (w *world) pollsUntilAsleep(p pair) (polls int64, read <-chan error) {
	before := w.client.Counters().Polls
	read = startRead(p.a)
	return w.client.Counters().Polls - before, read
}

func TestSpinnerMakesWayForAGoroutineThatItWoke(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		p, other := w.connectSpinner(), w.connect()
		for range 5 {
			woken := startRead(other.a)
			w.client.Pause()
			send(t, other.b, content(0, 1))
			polls, read := w.pollsUntilAsleep(p)
			require.Len(t, woken, 1, "the spinner polls for everyone")
			assert.Less(t, polls, int64(10))
			w.client.Resume()
			requireWokenAtOnce(t, p, read)
		}
		polls, _ := w.pollsUntilAsleep(p)
		assert.GreaterOrEqual(t, polls, int64(spinPolls-1), "making way is no reason to give up spinning")
	})
}

func TestSpinsGetRareWhileTheyDoNotPay(t *testing.T) {
	simulate(t, oneCQ, func(t *testing.T, w *world) {
		p := w.connectSpinner()
		spinsInVain := func(waits int) (spins int) {
			for range waits {
				polls, read := w.pollsUntilAsleep(p)
				if polls > spinPolls/2 {
					spins++
				}
				requireWokenAtOnce(t, p, read)
			}
			return spins
		}
		assert.InDelta(t, 5, spinsInVain(100), 2)
		assert.Equal(t, 2, spinsInVain(512))

		w.paySpins(p, 300)
		assert.InDelta(t, 5, spinsInVain(100), 2, "those that paid are to its credit")
	})
}

func TestLongWriteLetsCompletionsIn(t *testing.T) {
	// On one processor, a lock that is freed and taken again at once goes to nobody else.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	simulate(t, oneCQNoSRQ, func(t *testing.T, w *world) {
		tp := w.tapClient(new(tap))
		p := w.connect()
		w.client.Pause()
		send(t, p.b, content(0, 1))

		// The receive of that byte is posted again by its dispatch.
		var receivesPosted []int64
		tp.postSend = func() {
			if receivesPosted = append(receivesPosted, w.client.Counters().RecvPosts); len(receivesPosted) > 1 {
				return
			}
			w.client.Resume()
			for turn := 0; turn < 100_000 && !engine(p.a).DispatchWaits(); turn++ {
				runtime.Gosched()
			}
			assert.True(t, engine(p.a).DispatchWaits())
		}
		send(t, p.a, content(0, 6*payload))
		idle(0)
		require.Len(t, receivesPosted, 2)
		assert.Equal(t, receivesPosted[0]+1, receivesPosted[1])
	})
}
