package rsock

import (
	"fmt"
	"runtime"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/rsock/credits"
)

// coresPerCQ is how many cores make another completion queue worth its memory.
const coresPerCQ = 4

// A reservation is what a connection holds of its device from start to end.
type reservation struct {
	// credits is what it offers, and recvDepth the same where it has its own
	// receive queue.
	credits, recvDepth int
	queue              sendQueue
	// These are what it has taken from the budget and from its two shares.
	ringBytes, price, deepPrice int
}

func (r *reservation) cqEntries() int { return r.queue.depth + r.recvDepth }

// admit reserves c's rings and completion entries, and picks its poller.
func (d *device) admit(c *stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure != nil {
		return d.failure
	}
	if len(d.conns) >= d.attr.MaxQP {
		err := &LimitError{Limit: fmt.Sprintf("queue pairs (%s has %d)", d.attr.Name, d.attr.MaxQP), Remedy: "close connections"}
		if !d.attr.CopiesOnPost {
			err.Remedy += ", or raise the driver's max_qp"
		}
		return err
	}
	r, err := d.reserve()
	if err != nil {
		return err
	}
	p, err := d.pollerFor(r.cqEntries())
	if err != nil {
		d.unreserve(r)
		return err
	}
	p.free -= r.cqEntries()
	c.poller, c.reserved = p, r
	d.conns[c] = struct{}{}
	d.connCount.Add(1)
	return nil
}

// reserve sizes a connection by what is left of the budget, and takes its part.
func (d *device) reserve() (reservation, error) {
	size, m := &d.size, d.memory
	r := reservation{credits: size.credits, queue: size.shallow}
	if d.shared == nil {
		// Each connection takes a small part of what is left, so many fit.
		left := min(m.conns.left()/int64(size.bufferPrice), m.left()/int64(size.segment))
		r.credits = max(int(min(left/32, int64(r.credits))), credits.Min)
		r.recvDepth = r.credits
	}
	queuePrice := func(queue sendQueue) int {
		if size.page == 0 {
			return 0
		}
		return size.qpBytes(queue, r.recvDepth) + (queue.depth+r.recvDepth)*cqEntryPrice
	}
	r.price = queuePrice(size.shallow) + r.recvDepth*size.bufferPrice
	if slabs, _ := d.slabs.usage(); slabs > 0 {
		r.price += shortSlab
	}
	if err := m.admit(r.price); err != nil {
		return r, err
	}
	if extra := queuePrice(size.deep) - queuePrice(size.shallow); m.deep.take(extra) {
		r.queue, r.deepPrice = size.deep, extra
	}
	rings := size.qpBytes(r.queue, r.recvDepth)
	if err := m.pin(rings); err != nil {
		d.unreserve(r)
		return r, err
	}
	r.ringBytes = rings
	return r, nil
}

func (d *device) unreserve(r reservation) {
	d.memory.give(r.ringBytes)
	d.memory.conns.give(r.price)
	d.memory.deep.give(r.deepPrice)
}

// pollerFor returns the emptiest poller, or a new one if that is full or if
// another core could work beside it.
func (d *device) pollerFor(entries int) (*poller, error) {
	var best *poller
	for _, p := range d.pollers {
		if p.free >= entries && (best == nil || p.free > best.free) {
			best = p
		}
	}
	spread := min(d.attr.CompletionVectors, runtime.GOMAXPROCS(0)/coresPerCQ, len(d.conns)+1)
	if best != nil && (len(d.pollers) >= spread || d.memory.limit < roomyMemory) {
		return best, nil
	}
	p, err := d.addPoller(entries)
	if err != nil && best != nil {
		return best, nil
	}
	return p, err
}

func (d *device) addPoller(entries int) (*poller, error) {
	// Every receive of the SRQ could complete on any one CQ.
	free := d.size.cqEntries - d.size.maxSRQDepth
	if len(d.pollers) >= d.attr.MaxCQ || free < entries {
		return nil, &LimitError{Limit: "completion queue entries on " + d.attr.Name, Remedy: "close connections"}
	}
	p, err := newPoller(d, len(d.pollers)%max(d.attr.CompletionVectors, 1))
	if err != nil {
		return nil, err
	}
	p.free = free
	d.pollers = append(d.pollers, p)
	return p, nil
}

// dismiss undoes admit, and keeps the connection's counts.
func (d *device) dismiss(c *stream, counts Counters) {
	d.mu.Lock()
	defer d.mu.Unlock()
	c.poller.free += c.reserved.cqEntries()
	d.unreserve(c.reserved)
	d.ended.add(counts)
	delete(d.conns, c)
	d.connCount.Add(-1)
}

func (d *device) createQP(c *stream) (ibv.QP, error) {
	r := &c.reserved
	cfg := ibv.QPConfig{
		CQ: c.poller.cq, SendDepth: r.queue.depth, RecvDepth: r.recvDepth, Inline: r.queue.inline, OnEvent: c.onEvent,
	}
	if d.attr.CopiesOnPost {
		cfg.MaxSGE = 2
	}
	if d.shared != nil {
		cfg.SRQ = d.shared.srq
	}
	return c.endpoint.CreateQP(d.pd, cfg)
}
