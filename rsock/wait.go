package rsock

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/yield"
)

const (
	waiterIdle uint32 = iota
	waiterPolling
	waiterParked
)

const (
	// maxMisses makes a waiter whose spins never pay try one in 256 waits.
	maxMisses = 10
	// pollsPerClock is how many empty polls go by between looks at the clock.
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

// A spinLimit ends a spin once both its time and its polls are used up.
type spinLimit struct {
	time  time.Duration
	polls int
}

// spinLimitFor reads Config.SpinTime. The default is about what a sleep and a
// wakeup cost, and its polls make it longer on a machine where those cost more.
func spinLimitFor(spinTime time.Duration) spinLimit {
	if spinTime == 0 {
		return spinLimit{100 * time.Microsecond, 512}
	}
	return spinLimit{time: spinTime}
}

var (
	// spinners counts the goroutines that spin in this process.
	spinners atomic.Int32
	// pollsAwake counts their polls since a call last slept, with GOMAXPROCS=1.
	pollsAwake atomic.Int64
)

// A waiter is the one call that may be blocked in one direction.
type waiter struct {
	// state leaves idle, and returns to it, only under stream.mu.
	state  atomic.Uint32
	unpark chan struct{}
	// misses is how badly spinning has paid, and skips how many waits are still
	// to go without it. Only the blocked call uses them.
	misses uint8
	skips  uint16
}

// wait releases c.mu until wake is called on w. The caller checks again what it
// was waiting for.
func (c *stream) wait(w *waiter) {
	if w.unpark == nil {
		w.unpark = make(chan struct{}, 1)
	}
	w.state.Store(waiterPolling)
	c.mu.Unlock()

	p := c.poller
	if !p.spin(w, c.spinLimit) {
		p.depend()
		parked := w.state.CompareAndSwap(waiterPolling, waiterParked)
		if !parked {
			p.dependents.Add(-1)
		}
		p.rest()
		if parked {
			if p.soleProcessor && !w.woken() {
				pollsAwake.Store(0)
			}
			<-w.unpark
		}
	}
	c.mu.Lock()
}

// wake ends a wait on w, if there is one. The caller holds c.mu.
func (c *stream) wake(w *waiter) {
	if w.state.Load() != waiterIdle && w.state.Swap(waiterIdle) == waiterParked {
		p := c.poller
		p.dependents.Add(-1)
		p.wakes.Add(1)
		p.endStreak()
		c.counts.Wakeups++
		w.unpark <- struct{}{}
	}
}

func (c *stream) wakeAll() {
	c.wake(&c.reader)
	c.wake(&c.writer)
	c.wake(&c.closer)
}

func (w *waiter) woken() bool { return w.state.Load() == waiterIdle }

// spin polls on w's behalf for as long as that is likely to pay, and reports
// whether w was woken. If not, the caller must call rest.
func (p *poller) spin(w *waiter, limit spinLimit) bool {
	if w.skips > 0 {
		w.skips--
		limit.time = 0
	}
	if limit.time <= 0 || !p.startSpinning() {
		p.tryPoll()
		return w.woken()
	}
	polls, timedOut := p.pollUntil(w, limit)
	if p.soleProcessor {
		pollsAwake.Add(int64(polls))
	}
	paid := w.woken()
	switch {
	case timedOut:
		w.misses = min(w.misses+2, maxMisses)
		w.skips = 1<<w.misses>>2 - 1
	case paid:
		w.misses -= min(w.misses, 1)
		p.spinPaid()
	}
	spinners.Add(-1)
	p.spinning.Store(false)
	if paid {
		p.rest()
	}
	return paid
}

// pollUntil polls until w is woken, the time is up, or another goroutine has
// been woken and wants this core.
func (p *poller) pollUntil(w *waiter, limit spinLimit) (polls int, timedOut bool) {
	wakes := p.wakes.Load()
	var start time.Time
	// The count of polls is a second bound, for a clock that stands still.
	for polls = 1; polls < int(limit.time); polls++ {
		p.tryPoll()
		if w.woken() || p.wakes.Load() != wakes {
			return polls, false
		}
		if p.device.attr.Emulated {
			yield.Core() // to the kernel thread that moves the packets
		} else if polls%pollsPerYield == 0 && p.device.attr.CopiesOnPost && yield.UnlessCrowded() {
			return polls, true
		}
		if polls%pollsPerTurn == 0 {
			runtime.Gosched()
		}
		switch {
		case polls == pollsPerClock:
			start = time.Now()
		case polls%pollsPerClock == 0 && polls >= limit.polls && time.Since(start) > limit.time:
			return polls, true
		}
	}
	return polls, true
}

// startSpinning admits one spinner to a CQ, and one to every two cores.
func (p *poller) startSpinning() bool {
	if p.spinning.Load() || p.soleProcessor && pollsAwake.Load() >= pollsPerSleep {
		return false
	}
	if spinners.Add(1) > p.maxSpinners || !p.spinning.CompareAndSwap(false, true) {
		spinners.Add(-1)
		return false
	}
	return true
}

// maxSpinners lets even a sole processor spin, if the peer has a core to answer on.
func maxSpinners(processors, cores int) int32 { return int32(min(max(processors, 2), cores) / 2) }
