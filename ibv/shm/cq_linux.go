package shm

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

var errOverrun = &ibv.EventError{Event: ibv.Event{Type: ibv.EventCQError}}

// A cq merges the peer's slots with a private queue of send completions.
type cq struct {
	link    *link
	entries int
	onEvent func(ibv.Event)
	// queued is the length of the private queue. It is written under mu.
	queued          atomic.Int64
	overrun, closed atomic.Bool
	// armed is the private twin of the bell's flag. The peer clears that one
	// before it rings, and may be stopped in between.
	armed atomic.Bool
	// pacer is Poll's own.
	pacer pacer

	mu sync.Mutex
	// ring's length is zero or a power of two. It grows as needed.
	ring  []sendCompletion
	first int

	qps atomic.Int64
	// waiting is held by WaitOrPark, so that Close can see it out.
	waiting sync.Mutex
	// resume ends Wait's sleep on resumed.
	resume  func()
	resumed chan struct{}
}

type sendCompletion struct {
	qp *qp
	id uint64
	// after is how many slots are read first, so that a failure does not
	// overtake messages that arrived before it.
	after    uint64
	sequence uint32
	status   ibv.Status
	op       ibv.Op
}

func (l *link) CreateCQ(cfg ibv.CQConfig) (ibv.CQ, error) {
	if err := check.CQ(cfg, l.Attr()); err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.hasCQ {
		return nil, exhausted("the device has its one CQ")
	}
	l.hasCQ = true
	l.retainResources()
	census.Opened(census.CQ)
	resumed := make(chan struct{}, 1)
	return &cq{link: l, entries: cfg.Entries, onEvent: cfg.OnEvent, resumed: resumed, resume: func() { resumed <- struct{}{} }}, nil
}

// Poll takes no lock and writes nothing when the queue is empty.
func (c *cq) Poll(into []ibv.Completion) (int, error) {
	if c.overrun.Load() {
		return 0, errOverrun
	}
	l := c.link
	if l.canResumeSends() {
		l.resumeSends()
	}
	n, queued := 0, int(c.queued.Load())
	if queued > 0 {
		n = c.takeSends(into[:min(queued, len(into))], l.rx.head.Load())
		queued -= n
	}
	if c.pacer.due {
		c.pacer.wait()
	}
	if n < len(into) && l.arrived() {
		if taken := l.takeReceives(into[n:]); taken > 0 {
			c.pacer.took(l, into[n:n+taken])
			n += taken
		}
	}
	if queued > 0 && n < len(into) {
		n += c.takeSends(into[n:min(n+queued, len(into))], noCutoff)
	}
	return n, nil
}

// takeSends fills into, which is no longer than the queue, until it meets an
// entry that waits for more than received.
func (c *cq) takeSends(into []ibv.Completion, received uint64) int {
	c.mu.Lock()
	n := 0
	for ; n < len(into) && c.ring[c.first].after <= received; n++ {
		s := &c.ring[c.first]
		into[n] = ibv.Completion{ID: s.id, QP: s.qp.num, Status: s.status, Op: s.op}
		s.qp.retired.Store(s.sequence)
		s.qp = nil
		c.first = (c.first + 1) & (len(c.ring) - 1)
	}
	c.queued.Add(int64(-n))
	c.mu.Unlock()
	return n
}

func (c *cq) push(s sendCompletion) {
	l := c.link
	c.mu.Lock()
	queued := int(c.queued.Load())
	if queued < c.entries {
		if queued == len(c.ring) {
			grown := make([]sendCompletion, max(2*queued, 16))
			copy(grown[copy(grown, c.ring[c.first:]):], c.ring[:c.first])
			c.ring, c.first = grown, 0
		}
		c.ring[(c.first+queued)&(len(c.ring)-1)] = s
		c.queued.Add(1)
	} else if !c.overrun.Swap(true) {
		l.notify(c.onEvent, errOverrun.Event)
	}
	c.mu.Unlock()
	armed := c.armed.Load() && c.armed.Swap(false)
	if l.own.cqBell.claim() || armed || s.status != ibv.StatusSuccess {
		l.cqBell.wake()
	}
}

func (c *cq) Arm() error {
	c.link.cqBell.arm()
	c.armed.Store(true)
	return nil
}

func (c *cq) Wait() error {
	for {
		if parked, err := c.WaitOrPark(c.resume); !parked {
			return err
		}
		<-c.resumed
	}
}

func (c *cq) WaitOrPark(resume func()) (parked bool, err error) {
	c.waiting.Lock()
	defer c.waiting.Unlock()
	if !c.closed.Load() && c.link.cqBell.waitOrPark(resume) {
		return true, nil
	}
	if c.closed.Load() {
		return false, net.ErrClosed
	}
	// After a ring, the next send completion need not wake anybody.
	if c.armed.Swap(false) && c.link.own.cqBell.armed.Load() != 0 {
		c.armed.Store(true)
	}
	return false, nil
}

func (c *cq) Wake() { c.link.cqBell.wake() }

func (c *cq) Close() error {
	if n := c.qps.Load(); n != 0 {
		return fmt.Errorf("shm: the CQ still has %d QPs: %w", n, unix.EBUSY)
	}
	if c.closed.Swap(true) {
		return nil
	}
	l := c.link
	l.cqBell.wake()
	c.waiting.Lock()
	l.cqBell.disarm()
	c.waiting.Unlock()
	l.cqBell.dropWire()
	l.mu.Lock()
	l.hasCQ = false
	l.mu.Unlock()
	census.Closed(census.CQ)
	l.releaseResources()
	return nil
}
