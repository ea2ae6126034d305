package shm

import (
	"math"
	"sync"
)

// A cqBell is the bell that a CQ waits for. A quiet one needs no goroutine: its waiter
// parks, and is resumed when the link hears a ring. A busy one has a wire.
type cqBell struct {
	bell
	link *link

	mu sync.Mutex
	// woken ends the next wait.
	woken bool
	// resume is set while the waiter is parked, and wire only while it is not.
	resume func()
	wire   *ownWire
	// wakes counts those of this sweep that a wire would have served.
	wakes int
}

// waitOrPark returns once the bell has rung, or wake was called, since it last did so. Or
// it parks: it returns at once, and calls resume when another call would not park.
func (b *cqBell) waitOrPark(resume func()) (parked bool) {
	b.mu.Lock()
	wire := b.wire
	if parked = !b.woken && wire == nil && !b.rang(); parked {
		b.resume = resume
	} else if wire == nil {
		if b.wakes++; earnsWire(b.wakes) {
			b.wakes, b.wire = math.MinInt, b.link.offerWire() // once in a sweep
		}
	}
	b.woken = false
	b.mu.Unlock()
	if wire == nil {
		return parked
	}
	if !wire.wait() {
		b.dropWire()
	}
	b.mu.Lock()
	b.woken = false
	b.mu.Unlock()
	return false
}

// wake ends the present wait or else the next, without a system call.
func (b *cqBell) wake() {
	b.mu.Lock()
	resume := b.resume
	if b.woken, b.resume = true, nil; b.wire != nil {
		b.wire.file.Wake()
	}
	b.mu.Unlock()
	if resume != nil {
		resume()
	}
}

// dropWire has the peer ring on the link's socket again.
func (b *cqBell) dropWire() {
	b.mu.Lock()
	wire := b.wire
	b.wire = nil
	b.mu.Unlock()
	if wire != nil {
		wire.close()
		b.wake() // a ring may have gone with it
	}
}

func (b *cqBell) forgetWakes() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.wakes = 0
}
