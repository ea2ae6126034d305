// Package turnstile makes the calls of a listener's Accept wait, with a deadline.
//
// It makes its channels once and shares no timer. So a listener that was made
// outside a testing/synctest bubble can be used inside one, where a sync.Cond
// or a new channel would be fatal to wake from outside.
package turnstile

import (
	"sync"
	"time"
)

// A Turnstile lets its callers wait one at a time, as a socket does.
type Turnstile struct {
	turn, wake chan struct{}

	mu       sync.Mutex
	deadline time.Time
}

// New returns a turnstile with no deadline.
func New() *Turnstile {
	return &Turnstile{turn: make(chan struct{}, 1), wake: make(chan struct{}, 1)}
}

// Await calls done at once, after each Wake and at the deadline, until it
// returns true. It must do so once told that the deadline has expired.
func (t *Turnstile) Await(done func(expired bool) bool) {
	t.turn <- struct{}{}
	defer func() { <-t.turn }()
	for {
		t.mu.Lock()
		deadline := t.deadline
		t.mu.Unlock()
		var timeout <-chan time.Time
		if done(!deadline.IsZero() && !time.Now().Before(deadline)) {
			return
		} else if !deadline.IsZero() {
			timeout = time.After(time.Until(deadline))
		}
		select {
		case <-t.wake:
		case <-timeout:
		}
	}
}

// Wake has the waiting caller look again. It never blocks.
func (t *Turnstile) Wake() {
	select {
	case t.wake <- struct{}{}:
	default:
	}
}

// SetDeadline reaches callers that already wait. The zero time means none.
func (t *Turnstile) SetDeadline(deadline time.Time) {
	if !deadline.IsZero() {
		// With a monotonic reading, setting the clock does not move it.
		deadline = time.Now().Add(time.Until(deadline))
	}
	t.mu.Lock()
	t.deadline = deadline
	t.mu.Unlock()
	t.Wake()
}
