// Package progress makes sure that somebody polls a completion queue (CQ), and
// hands each completion to the [Handler] of its queue pair.
//
// At every moment one of three things watches the CQ, so no completion is stranded:
//
//   - A blocked call is spinning on it (spin.go).
//   - The CQ is armed, and the poller's goroutine sleeps until it interrupts.
//   - A timer is pending that will arm it. Arming is put off like this after a
//     spin has succeeded, because that caller is likely to be back at once and
//     an armed CQ costs an interrupt for every message.
//
// Whoever ends one of the three calls [Poller.EnsureWatched].
package progress

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

const (
	// ArmDelay is how long arming is put off after a spin has succeeded.
	ArmDelay = time.Millisecond
	// SoloStreak is how many spins in a row must succeed, with no other call
	// woken, before those that sleep are taken to be idle.
	SoloStreak = 64
	// BatchSize is how many completions one poll asks for.
	BatchSize = 32
	// drainRounds bounds the batches that a caller polls on others' behalf.
	drainRounds = 4
)

// A Poller makes progress on one CQ.
type Poller struct {
	cq      ibv.CQ
	owner   Owner
	stopped chan struct{}

	armed, spinning, armDelayed atomic.Bool
	// spinSucceeded says that one did since armTimer last fired.
	spinSucceeded atomic.Bool
	// urgent counts sleeping calls, and handlers that wait for a completion with
	// no call of their own. For their sake arming is not put off.
	urgent atomic.Int32
	// streak counts successful spins, up to SoloStreak.
	streak atomic.Int32
	// wakes counts sleeping calls woken.
	wakes, interrupts atomic.Uint64
	armTimer          *time.Timer

	handlersMu sync.RWMutex
	handlers   map[uint32]Handler

	// token is held for both polling and dispatch, so completions keep their order.
	token          sync.Mutex
	dead, wasEmpty bool
	// last is the handler of lastQP, to spare the map.
	last        Handler
	lastQP      uint32
	completions [BatchSize]ibv.Completion
}

// NewPoller starts to watch cq, which it closes in the end.
func NewPoller(cq ibv.CQ, owner Owner) *Poller {
	p := &Poller{cq: cq, owner: owner, stopped: make(chan struct{}), handlers: map[uint32]Handler{}}
	p.armTimer = time.AfterFunc(time.Hour, p.endArmDelay)
	p.armTimer.Stop()
	go p.run()
	return p
}

// Close waits for the poller's goroutine, and closes the CQ.
func (p *Poller) Close() {
	p.token.Lock()
	p.dead = true
	p.token.Unlock()
	p.armTimer.Stop()
	p.cq.Wake()
	<-p.stopped
	_ = p.cq.Close()
}

// Interrupts counts the times that the completion channel woke the poller.
func (p *Poller) Interrupts() uint64 { return p.interrupts.Load() }

// run sleeps on the completion channel.
func (p *Poller) run() {
	defer close(p.stopped)
	for p.drain() {
		p.EnsureWatched()
		if err := p.cq.Wait(); err != nil {
			p.token.Lock()
			p.fail(err)
			p.token.Unlock()
			return
		}
		p.interrupts.Add(1)
		p.armed.Store(false)
	}
}

// drain polls until the CQ is empty or a spinner has taken over, and reports
// whether it is still alive.
func (p *Poller) drain() bool {
	for {
		p.token.Lock()
		empty := p.spinning.Load() || p.pollRounds()
		dead := p.dead
		p.token.Unlock()
		if empty || dead {
			return !dead
		}
		// The goroutines just woken are queued behind this one.
		runtime.Gosched()
	}
}

// pollRounds reports whether the CQ ran empty within a few batches.
func (p *Poller) pollRounds() bool {
	for range drainRounds {
		if p.poll() < BatchSize {
			return true
		}
	}
	return false
}

// CatchUp dispatches every completion that is in the CQ now, of which there are
// at most limit. The caller holds no handler's lock.
func (p *Poller) CatchUp(limit int) {
	for polled := 0; polled <= limit; polled += drainRounds * BatchSize {
		p.token.Lock()
		empty := p.pollRounds()
		p.token.Unlock()
		if empty {
			return
		}
	}
}

// TryPoll polls once unless somebody else is doing so. The caller holds no
// handler's lock.
func (p *Poller) TryPoll() {
	if p.token.TryLock() {
		p.poll()
		p.token.Unlock()
	}
}

// EnsureWatched arms the CQ, unless somebody will see the next completion soon
// enough. The caller holds no handler's lock.
func (p *Poller) EnsureWatched() {
	if p.armDelayed.Load() && (p.urgent.Load() == 0 || p.streak.Load() >= SoloStreak) {
		return
	}
	if p.armed.Load() || p.spinning.Load() {
		return
	}
	p.token.Lock()
	defer p.token.Unlock()
	// The flag goes up first: run may clear it as soon as the CQ is armed.
	if p.dead || p.armed.Swap(true) {
		return
	}
	if err := p.cq.Arm(); err != nil {
		p.fail(err)
		return
	}
	// Arming says nothing of the completions that were there before.
	if !p.pollRounds() {
		p.cq.Wake()
	}
}

// AddUrgent asks for completions to be seen at once, until RemoveUrgent. The
// caller must go on to call EnsureWatched.
func (p *Poller) AddUrgent() {
	p.urgent.Add(1)
	p.endStreak()
}

// RemoveUrgent undoes AddUrgent.
func (p *Poller) RemoveUrgent() { p.urgent.Add(-1) }

func (p *Poller) endStreak() {
	if p.streak.Load() != 0 {
		p.streak.Store(0)
	}
}

// delayArming follows a spin that has succeeded.
func (p *Poller) delayArming() {
	if p.streak.Load() < SoloStreak {
		p.streak.Add(1)
	}
	if !p.spinSucceeded.Load() {
		p.spinSucceeded.Store(true)
	}
	if !p.armDelayed.Load() && p.armDelayed.CompareAndSwap(false, true) {
		p.armTimer.Reset(ArmDelay)
	}
}

func (p *Poller) endArmDelay() {
	if p.spinSucceeded.Swap(false) {
		p.armTimer.Reset(ArmDelay)
		return
	}
	p.armDelayed.Store(false)
	p.EnsureWatched()
}

// fail marks the CQ dead, and tells its owner. The caller holds the token.
func (p *Poller) fail(err error) {
	if !p.dead {
		p.dead = true
		p.owner.Failed(err)
	}
}
