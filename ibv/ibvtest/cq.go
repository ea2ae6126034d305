package ibvtest

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

var errDeadCQ = fmt.Errorf("ibvtest: the CQ is dead: %w", syscall.EIO)

type cq struct {
	dev     *device
	onEvent func(ibv.Event)
	size    int
	ring    ring
	qps     int
	entries fifo[cqEntry]

	// activeCalls is counted outside the lock, to catch calls that overlap.
	activeCalls atomic.Int32
	// idle says that Poll would find nothing and change nothing, so that a
	// spinning poller does not fight the sender for the lock.
	idle atomic.Bool

	changed                         sync.Cond
	notify                          func()
	armed, notified, woken, waiting bool
	// notificationPending says that a notification is on its way, or has yet to end a Wait.
	notificationPending bool
	dead, closed        bool
}

// A cqEntry is a completion, and what polling it gives back.
type cqEntry struct {
	ibv.Completion
	qp *qp
	// region holds the buffer of a receive, and is nil for a send.
	region *mr
	// through is how many of the QP's sends are over with this one.
	through uint64
}

var _ ibv.ResizableCQ = (*cq)(nil)

func (d *device) CreateCQ(cfg ibv.CQConfig) (ibv.CQ, error) {
	f := d.f
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := d.enter("CreateCQ", false); err != nil {
		return nil, err
	}
	if cfg.Vector < 0 || cfg.Vector >= f.cfg.Vectors {
		return nil, invalid("CreateCQ: no vector %d", cfg.Vector)
	}
	c := &cq{dev: d, size: cfg.Entries, onEvent: cfg.OnEvent}
	err := c.checkSize(cfg.Entries)
	if err == nil {
		c.ring, err = d.pinRing(f.cfg.cqRing(cfg.Entries))
	}
	if err != nil {
		return nil, err
	}
	c.changed.L = &f.mu
	c.notify = func() {
		c.notified = true
		c.changed.Broadcast()
	}
	d.cqs = append(d.cqs, c)
	f.opened(census.CQ)
	return c, nil
}

func (c *cq) checkSize(entries int) error {
	if limit := c.dev.f.cfg.MaxCQEntries; entries < max(c.entries.len, 1) || entries > limit {
		return invalid("CQ of %d entries, with %d queued and a limit of %d", entries, c.entries.len, limit)
	}
	return nil
}

// enter begins one of the calls that must not overlap, given how many were
// under way with this one.
func (c *cq) enter(name string, activeCalls int32) error {
	if activeCalls > 1 {
		return c.dev.f.violation("concurrent %s: another Poll, Arm or Resize of the CQ is under way", name)
	}
	return c.dev.enter(name, c.closed)
}

// Resize pins the new ring before it lets go of the old, as adapters do.
func (c *cq) Resize(entries int) error {
	activeCalls := c.activeCalls.Add(1)
	defer c.activeCalls.Add(-1)
	c.dev.f.mu.Lock()
	defer c.dev.f.mu.Unlock()
	if err := c.enter("CQ.Resize", activeCalls); err != nil {
		return err
	}
	if err := c.checkSize(entries); err != nil {
		return err
	}
	pinned, err := c.dev.host.pin(c.dev.f.cfg.cqRing(entries))
	if err != nil {
		return err
	}
	c.dev.host.unpin(c.ring.pinned)
	c.size, c.ring.pinned = entries, pinned
	return nil
}

func (c *cq) Poll(into []ibv.Completion) (int, error) {
	f, h := c.dev.f, c.dev.host
	if c.idle.Load() && c.activeCalls.Load() == 0 && h.callsToFailure.Load() == 0 {
		h.idlePolls.Add(1)
		return 0, nil
	}
	activeCalls := c.activeCalls.Add(1)
	defer c.activeCalls.Add(-1)
	f.mu.Lock()
	defer f.mu.Unlock()
	h.counters.Polls++
	// The ring of a device that is gone can still be read.
	if activeCalls > 1 || c.closed {
		return 0, c.enter("CQ.Poll", activeCalls)
	}
	if err := h.call("CQ.Poll"); err != nil {
		c.kill()
		return 0, err
	}
	f.maybeRunEarly(8)
	if c.dead {
		return 0, errDeadCQ
	}
	n := min(len(into), c.entries.len)
	for i := range n {
		e := c.entries.pop()
		into[i] = e.Completion
		e.qp.unpolled--
		e.release()
	}
	if n == 0 && c.entries.len == 0 && !f.delayed {
		c.idle.Store(true)
	}
	return n, nil
}

// release frees the slots and buffers that the entry stands for.
func (e *cqEntry) release() {
	if e.region == nil {
		e.qp.retire(e.through, true)
		return
	}
	e.region.posted--
	e.qp.rq.slots--
	e.qp.maySend = true
}

func (c *cq) Arm() error {
	f := c.dev.f
	activeCalls := c.activeCalls.Add(1)
	defer c.activeCalls.Add(-1)
	f.mu.Lock()
	defer f.mu.Unlock()
	c.dev.host.counters.Arms++
	if err := c.enter("CQ.Arm", activeCalls); err != nil {
		return err
	}
	f.maybeRunEarly(2)
	c.armed = !c.notificationPending
	return nil
}

func (c *cq) Wait() error {
	f, h := c.dev.f, c.dev.host
	f.mu.Lock()
	defer f.mu.Unlock()
	if c.waiting && !c.closed {
		return f.violation("concurrent CQ.Wait")
	}
	if !c.closed && !h.paused && f.chance(32) {
		return nil
	}
	c.waiting = true
	h.await(&c.changed, func() bool { return c.notified }, func() bool { return c.woken || c.closed })
	c.waiting, c.woken = false, false
	if c.closed {
		return net.ErrClosed
	}
	if c.notified && !h.paused {
		c.notified, c.notificationPending = false, false
		h.counters.Wakeups++
	}
	return nil
}

func (c *cq) Wake() {
	c.dev.f.mu.Lock()
	defer c.dev.f.mu.Unlock()
	if c.closed {
		_ = c.dev.f.violation("CQ.Wake after Close")
	}
	c.woken = true
	c.changed.Broadcast()
}

func (c *cq) Close() error {
	d := c.dev
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if c.closed {
		return nil
	}
	if c.qps > 0 {
		return d.f.violation("CQ closed before %d of its QPs", c.qps)
	}
	c.closed = true
	c.idle.Store(false)
	c.changed.Broadcast()
	d.cqs = without(d.cqs, c)
	d.unpinRing(c.ring)
	d.f.closed(census.CQ)
	return d.host.call("CQ.Close")
}

// add queues a completion. A dead CQ keeps it too, unseen, until its QP closes.
func (c *cq) add(e cqEntry) {
	f := c.dev.f
	if c.entries.len >= c.size && !c.dead {
		_ = f.violation("CQ overrun: all %d entries are in use", c.size)
		c.fault()
	}
	e.QP = e.qp.num
	if e.Status != ibv.StatusSuccess {
		garbage := f.rand.Uint32()
		e.Op, e.Len, e.Immediate = ibv.Op(garbage%uint32(ibv.OpRecvImmediate+1)), garbage, ^garbage
	}
	c.entries.push(e)
	e.qp.unpolled++
	if c.idle.Load() {
		c.idle.Store(false)
	}
	if c.armed && !c.dead {
		c.armed, c.notificationPending = false, true
		f.later(c.notify)
	}
}

// erase drops the completions of a QP that is being closed.
func (c *cq) erase(q *qp) {
	if q.unpolled == 0 {
		return
	}
	for range c.entries.len {
		if e := c.entries.pop(); e.qp != q {
			c.entries.push(e)
		} else if e.region != nil {
			e.release()
		}
	}
}

func (c *cq) kill() {
	c.dead = true
	c.idle.Store(false)
}

func (c *cq) fault() {
	if !c.dead {
		c.kill()
		c.dev.raise(c.onEvent, &c.closed, ibv.EventCQError)
		c.interrupt()
	}
}

// interrupt ends a Wait, once the device's events so far have been heard.
func (c *cq) interrupt() {
	f := c.dev.f
	f.inOrder(&c.dev.eventLine, func() {
		c.dev.host.emit(func(ibv.Event) {
			f.mu.Lock()
			defer f.mu.Unlock()
			c.woken = true
			c.changed.Broadcast()
		}, ibv.Event{})
	})
}
