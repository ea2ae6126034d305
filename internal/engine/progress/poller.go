// Package progress makes sure that somebody polls a completion queue (CQ), and
// hands each completion to the [Handler] of its queue pair.
//
// At every moment one of three things watches the CQ, so no completion is stranded:
//
//   - A blocked call is spinning on it (spin.go).
//   - The CQ is armed, and the poller's goroutine sleeps until it interrupts.
//   - A timer is pending that will arm it. Arming is put off like this after a
//     spin has succeeded and during a flood, because that caller is likely to be
//     back at once and an armed CQ costs an interrupt for every message (arm.go).
//
// Whoever ends one of the three calls [Poller.EnsureWatched].
package progress

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
)

const (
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
	// parking is cq, if run can end while that is quiet. resume starts it again.
	parking ibv.ParkingCQ
	resume  func()

	// away says that the spinner has given other goroutines a turn.
	armed, spinning, away atomic.Bool
	spinner               spinner
	flood                 flood
	// armDelay is what armTimer runs for, or zero while arming is not put off.
	// maxArmDelay is zero until a spin has succeeded.
	armDelay, maxArmDelay atomic.Int64
	// Since armTimer last fired, attended says that a spin has succeeded or a flood
	// gone on, and stirred that somebody has become urgent.
	attended, stirred atomic.Bool
	// urgent counts sleeping calls, and handlers that wait for a completion with
	// no call of their own. For their sake arming is not put off.
	urgent atomic.Int32
	// streak counts successful spins, up to SoloStreak.
	streak atomic.Int32
	// hurried says that a brief call has been woken, and may not have run yet.
	hurried atomic.Bool
	// wakes counts sleeping calls woken.
	wakes, interrupts atomic.Uint64
	armTimer          closableTimer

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
	p.armTimer.init(p.endArmDelay)
	p.parking, _ = cq.(ibv.ParkingCQ)
	rerun := func() { p.run(true) } // so that a resume allocates nothing
	p.resume = func() { go rerun() }
	go p.run(false)
	return p
}

// Close waits for the poller's goroutine, and closes the CQ.
func (p *Poller) Close() {
	p.token.Lock()
	p.dead = true
	p.token.Unlock()
	p.armTimer.close()
	p.cq.Wake()
	<-p.stopped
	_ = p.cq.Close()
}

// Interrupts counts the times that the completion channel woke the poller.
func (p *Poller) Interrupts() uint64 { return p.interrupts.Load() }

// run sleeps on the completion channel. A resumed run goes on with the wait that parked.
func (p *Poller) run(resumed bool) {
	for resumed || p.drain() {
		if !resumed {
			p.EnsureWatched()
		}
		parked, err := p.wait()
		if parked {
			return
		}
		if resumed = false; err != nil {
			p.token.Lock()
			p.fail(err)
			p.token.Unlock()
			break
		}
		p.interrupts.Add(1)
		p.armed.Store(false)
	}
	close(p.stopped)
}

func (p *Poller) wait() (parked bool, err error) {
	if p.parking != nil {
		return p.parking.WaitOrPark(p.resume)
	}
	return false, p.cq.Wait()
}

// Between calls f while no completion is being handled.
func (p *Poller) Between(f func()) {
	p.token.Lock()
	defer p.token.Unlock()
	f()
}

// drain polls until the CQ is empty or a spinner has taken over, and reports
// whether it is still alive.
func (p *Poller) drain() bool {
	for {
		p.token.Lock()
		// Armed first, the CQ needs one poll for each interrupt and not two.
		armed := !p.watched() && p.arm()
		empty := !armed && p.spinning.Load() || p.pollRounds()
		if armed && !empty {
			p.armed.Store(false) // those that are left will bring no interrupt
		}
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

// fail marks the CQ dead, and tells its owner. The caller holds the token.
func (p *Poller) fail(err error) {
	if !p.dead {
		p.dead = true
		p.owner.Failed(err)
	}
}
