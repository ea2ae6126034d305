package progress

import (
	"sync/atomic"
)

const (
	waiterIdle uint32 = iota
	waiterPolling
	waiterAsleep
)

// A Waiter is a place for one blocked call at a time. The zero value works.
type Waiter struct {
	// state leaves idle, and returns to it, only under the caller's lock.
	state atomic.Uint32
	wake  chan struct{}
	spins history
	// brief is what the last Wake said.
	brief atomic.Bool
}

// Waiting reports whether a call is blocked, and has not been woken.
func (w *Waiter) Waiting() bool { return w.state.Load() != waiterIdle }

// Asleep reports whether that call has stopped polling.
func (w *Waiter) Asleep() bool { return w.state.Load() == waiterAsleep }

// Wait releases mu until Wake is called on w. It spins for as long as policy
// says, and then sleeps. The caller checks again what it was waiting for.
func (p *Poller) Wait(w *Waiter, mu *Mutex, policy *SpinPolicy) {
	if w.wake == nil {
		w.wake = make(chan struct{}, 1)
	}
	w.state.Store(waiterPolling)
	mu.Unlock()

	if !p.spin(w, policy) {
		p.AddUrgent()
		asleep := w.state.CompareAndSwap(waiterPolling, waiterAsleep)
		if !asleep {
			p.RemoveUrgent()
		}
		p.EnsureWatched()
		if asleep {
			if w.Waiting() {
				policy.noteSleep()
			}
			<-w.wake
		}
	}
	mu.Lock()
}

// Wake ends a Wait on w, if there is one, and reports whether it had gone to
// sleep. The caller holds the lock that Wait was given.
// brief says that the call has little to do, and so should not wait behind a long one.
func (p *Poller) Wake(w *Waiter, brief bool) (slept bool) {
	if !w.Waiting() {
		return false
	}
	if w.brief.Load() != brief {
		w.brief.Store(brief)
	}
	if brief && !p.hurried.Load() {
		p.hurried.Store(true)
	}
	if w.state.Swap(waiterIdle) != waiterAsleep {
		return false
	}
	p.RemoveUrgent()
	p.wakes.Add(1)
	p.endStreak()
	w.wake <- struct{}{}
	return true
}
