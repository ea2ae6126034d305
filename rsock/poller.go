package rsock

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

const (
	// coverPeriod is how long a CQ may go unwatched after a spinner has left.
	coverPeriod = time.Millisecond
	// soloStreak is how many spins in a row must pay, with no other goroutine
	// woken, before parked goroutines are taken to be idle.
	soloStreak = 64
	// drainRounds bounds the batches that a caller polls on others' behalf.
	drainRounds = 4
)

// A poller makes progress on one CQ. At every moment one of these holds, so no
// completion is stranded:
//
//   - a blocked call is spinning on the CQ;
//   - the CQ is armed, or has been woken, so that run will poll it;
//   - the cover timer is pending. A spinner that was just served is likely to be
//     back at once, and arming would cost an interrupt for every message.
//
// Whoever ends one of these calls rest.
type poller struct {
	device      *device
	cq          ibv.CQ
	ringBytes   int
	stopped     chan struct{}
	maxSpinners int32
	// soleProcessor says that GOMAXPROCS is 1.
	soleProcessor bool
	// free is the entries not yet reserved. Guarded by device.mu.
	free int

	armed, spinning, covered atomic.Bool
	// served says that a spin paid since the cover timer last fired.
	served atomic.Bool
	// dependents counts parked goroutines, and connections that wait for a
	// completion with no goroutine of their own.
	dependents atomic.Int32
	streak     atomic.Int32
	// wakes counts parked goroutines woken.
	wakes atomic.Uint64
	cover *time.Timer

	connsMu sync.RWMutex
	conns   map[uint32]*stream

	// token covers both polling and dispatch, so completions keep their order.
	token       sync.Mutex
	dead        bool
	last        *stream // of the latest completion, to spare the map
	completions [pollBatch]ibv.Completion
	// spent are receive buffers on their way back to the pool.
	spent []*buffer
	// burst counts receives since the CQ was last seen empty.
	burst int
}

func newPoller(d *device, vector int) (*poller, error) {
	ringBytes := d.size.cqBytes()
	if err := d.memory.pin(ringBytes); err != nil {
		return nil, err
	}
	cq, err := d.dev.CreateCQ(ibv.CQConfig{Entries: d.size.cqEntries, Vector: vector, OnEvent: d.onEvent})
	if err != nil {
		d.memory.give(ringBytes)
		return nil, err
	}
	p := &poller{device: d, cq: cq, ringBytes: ringBytes, stopped: make(chan struct{}), conns: map[uint32]*stream{}}
	processors := runtime.GOMAXPROCS(0)
	p.maxSpinners, p.soleProcessor = maxSpinners(processors, runtime.NumCPU()), processors == 1
	p.cover = time.AfterFunc(time.Hour, p.endCover)
	p.cover.Stop()
	go p.run()
	return p, nil
}

func (p *poller) close() {
	p.token.Lock()
	p.dead = true
	p.token.Unlock()
	p.cover.Stop()
	p.cq.Wake()
	<-p.stopped
	_ = p.cq.Close()
	p.device.memory.give(p.ringBytes)
}

// run sleeps on the completion channel.
func (p *poller) run() {
	defer close(p.stopped)
	for p.drain() {
		p.rest()
		if err := p.cq.Wait(); err != nil {
			p.token.Lock()
			p.fail(err)
			p.token.Unlock()
			return
		}
		p.device.counts.wakeups.Add(1)
		p.armed.Store(false)
	}
}

// drain polls until the CQ is empty or a spinner has taken over, and reports
// whether it is still alive.
func (p *poller) drain() bool {
	for {
		p.token.Lock()
		empty := p.spinning.Load() || p.pollRounds(drainRounds)
		dead := p.dead
		p.token.Unlock()
		if empty || dead {
			return !dead
		}
		// The goroutines just woken are queued behind this one.
		runtime.Gosched()
	}
}

// pollRounds reports whether the CQ ran empty within so many batches.
func (p *poller) pollRounds(rounds int) bool {
	for range rounds {
		if p.poll() < pollBatch {
			return true
		}
	}
	return false
}

// catchUp dispatches every completion that is in the CQ now.
func (p *poller) catchUp() {
	d := p.device
	most := int(d.connCount.Load())*(d.size.deep.depth+d.size.credits) + d.size.maxSRQDepth
	for polled := 0; polled <= most; polled += drainRounds * pollBatch {
		p.token.Lock()
		empty := p.pollRounds(drainRounds)
		p.token.Unlock()
		if empty {
			return
		}
	}
}

// tryPoll polls once unless somebody else is doing so.
func (p *poller) tryPoll() {
	if p.token.TryLock() {
		p.poll()
		p.token.Unlock()
	}
}

// rest makes sure that somebody will see the next completion. The caller holds
// no connection's lock.
func (p *poller) rest() {
	if p.armed.Load() || p.spinning.Load() {
		return
	}
	if p.covered.Load() && (p.dependents.Load() == 0 || p.streak.Load() >= soloStreak) {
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
	if !p.pollRounds(drainRounds) {
		p.cq.Wake()
	}
}

// depend counts one more dependent. The caller must go on to call rest.
func (p *poller) depend() {
	p.dependents.Add(1)
	p.endStreak()
}

func (p *poller) endStreak() {
	if p.streak.Load() != 0 {
		p.streak.Store(0)
	}
}

// spinPaid lets the CQ stay unarmed for the spinner's return.
func (p *poller) spinPaid() {
	if p.streak.Load() < soloStreak {
		p.streak.Add(1)
	}
	if !p.served.Load() {
		p.served.Store(true)
	}
	if !p.covered.Load() && p.covered.CompareAndSwap(false, true) {
		p.cover.Reset(coverPeriod)
	}
}

func (p *poller) endCover() {
	if p.served.Swap(false) {
		p.cover.Reset(coverPeriod)
		return
	}
	p.covered.Store(false)
	p.rest()
}

// fail gives up a CQ that the device has. The caller holds the token.
func (p *poller) fail(err error) {
	if !p.dead {
		p.dead = true
		go p.device.fail(&ibv.EventError{Event: ibv.Event{Type: ibv.EventCQError, Cause: err}})
	}
}

func (p *poller) register(c *stream) {
	p.connsMu.Lock()
	defer p.connsMu.Unlock()
	p.conns[c.qpNum] = c
}

// unregister must come before the QP closes and its number is used again.
func (p *poller) unregister(c *stream) {
	p.token.Lock()
	defer p.token.Unlock()
	p.connsMu.Lock()
	defer p.connsMu.Unlock()
	delete(p.conns, c.qpNum)
	p.last = nil
}
