package progress

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/yield"
)

const (
	// The default spin lasts about what a sleep and a wakeup cost. Its polls make
	// it longer on a machine where those cost more.
	defaultSpinTime, defaultSpinPolls = 100 * time.Microsecond, 512
	// maxMisses makes a waiter whose spins never succeed try one in 256 waits.
	maxMisses = 10
	// pollsPerClock is how many empty polls go by between readings of the clock.
	pollsPerClock = 16
	// pollsPerTurn is how many go by before other goroutines get a turn. The
	// answer often needs one that is queued behind the spinner, as net/http's
	// reader needs its writer.
	pollsPerTurn = 128
	// pollsPerYield is how many go by before a peer on this host is offered the core.
	pollsPerYield = 1024
	// pollsPerSleep is how many go by, with GOMAXPROCS=1, before a call must sleep.
	// Go looks at its other sockets when a processor is idle, or else every 10 ms.
	pollsPerSleep = 1 << 14
)

var (
	// spinners counts the goroutines that spin in this process.
	spinners atomic.Int32
	// pollsAwake counts their polls since a call last slept, with GOMAXPROCS=1.
	pollsAwake atomic.Int64
)

// A SpinPolicy decides whether a blocked call polls before it sleeps, for how
// long, and whom it makes way for. The zero value never spins.
type SpinPolicy struct {
	// A spin ends once both its time and its polls are used up.
	time  time.Duration
	polls int
	// maxSpinners bounds the calls that spin at once in the process.
	maxSpinners int32
	// soleProcessor says that GOMAXPROCS is 1.
	soleProcessor bool
	// These are as in ibv.DeviceAttr.
	emulated, peerSharesCores bool
}

// NewSpinPolicy returns the policy for a spinTime, where zero means the default
// and a negative one never spins. processors is GOMAXPROCS.
func NewSpinPolicy(spinTime time.Duration, attr *ibv.DeviceAttr, processors, cores int) SpinPolicy {
	s := SpinPolicy{
		time: spinTime, soleProcessor: processors == 1, emulated: attr.Emulated, peerSharesCores: attr.PeerSharesCores,
		// One for every two cores. Even a sole processor spins, if the peer has a core to answer on.
		maxSpinners: int32(min(max(processors, 2), cores) / 2),
	}
	if spinTime == 0 {
		s.time, s.polls = defaultSpinTime, defaultSpinPolls
	}
	return s
}

func (s *SpinPolicy) noteSleep() {
	if s.soleProcessor {
		pollsAwake.Store(0)
	}
}

// A spinHistory makes a waiter spin ever more rarely while that is in vain.
type spinHistory struct {
	// misses is how badly spinning has gone, and skips how many waits are still
	// to go without it.
	misses uint8
	skips  uint16
}

// spin polls on w's behalf for as long as that is likely to succeed, and reports
// whether w was woken. If not, the caller must call EnsureWatched.
func (p *Poller) spin(w *Waiter, policy *SpinPolicy) bool {
	h := &w.history
	skip := h.skips > 0
	if skip {
		h.skips--
	}
	if skip || policy.time <= 0 || !p.startSpinning(policy) {
		p.TryPoll()
		return !w.Waiting()
	}
	polls, timedOut := p.pollUntilWoken(w, policy)
	if policy.soleProcessor {
		pollsAwake.Add(int64(polls))
	}
	woken := !w.Waiting()
	switch {
	case timedOut:
		h.misses = min(h.misses+2, maxMisses)
		h.skips = 1<<h.misses>>2 - 1
	case woken:
		h.misses -= min(h.misses, 1)
		p.delayArming()
	}
	spinners.Add(-1)
	p.spinning.Store(false)
	if woken {
		p.EnsureWatched()
	}
	return woken
}

// startSpinning admits one spinner to a CQ, and the policy's number to the process.
func (p *Poller) startSpinning(policy *SpinPolicy) bool {
	if p.spinning.Load() || policy.soleProcessor && pollsAwake.Load() >= pollsPerSleep {
		return false
	}
	if spinners.Add(1) > policy.maxSpinners || !p.spinning.CompareAndSwap(false, true) {
		spinners.Add(-1)
		return false
	}
	return true
}

// pollUntilWoken also stops when the time is up, or when another call has been
// woken and wants this core.
func (p *Poller) pollUntilWoken(w *Waiter, policy *SpinPolicy) (polls int, timedOut bool) {
	wakes := p.wakes.Load()
	var start time.Time
	// No poll takes under a nanosecond. This bound is for a clock that stands still.
	maxPolls := int(policy.time.Nanoseconds())
	for polls = 1; polls < maxPolls; polls++ {
		if p.token.TryLock() { // TryPoll, without its frame
			p.poll()
			p.token.Unlock()
		}
		if !w.Waiting() || p.wakes.Load() != wakes {
			return polls, false
		}
		if policy.emulated {
			yield.Core() // to the kernel thread that moves the packets
		} else if polls%pollsPerYield == 0 && policy.peerSharesCores && yield.UnlessCrowded() {
			return polls, true
		}
		if polls%pollsPerTurn == 0 {
			runtime.Gosched()
		}
		switch {
		case polls == pollsPerClock:
			start = time.Now()
		case polls%pollsPerClock == 0 && polls >= policy.polls && time.Since(start) > policy.time:
			return polls, true
		}
	}
	return polls, true
}
