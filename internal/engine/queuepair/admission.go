package queuepair

import (
	"fmt"
	"net/netip"
	"runtime"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/stats"
)

// A reservation is what a queue pair holds of its device from start to end.
type reservation struct {
	peerHost netip.Addr
	sends    sizing.SendQueue
	receives buffers.Offer
	// These are what it has taken from the budget and from its two shares.
	ringBytes, price, deepPrice int
}

func (r *reservation) cqEntries() int { return r.sends.Depth + r.receives.RecvDepth }

// admit reserves q's rings and completion entries, and picks its CQ.
func (d *device) admit(q *QueuePair, peerHost netip.Addr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure != nil {
		return d.failure
	}
	if len(d.queuePairs) >= d.attr.MaxQP {
		err := &ibv.LimitError{Limit: fmt.Sprintf("queue pairs (%s has %d)", d.attr.Name, d.attr.MaxQP), Remedy: "close connections"}
		if !d.attr.FixedLimits {
			err.Remedy += ", or raise the driver's max_qp"
		}
		return err
	}
	r, err := d.reserve(peerHost)
	if err != nil {
		return err
	}
	cq, err := d.cqFor(r.cqEntries())
	if err != nil {
		d.unreserve(r)
		return err
	}
	cq.free -= r.cqEntries()
	q.cq, q.reserved = cq, r
	d.queuePairs[q] = struct{}{}
	d.queuePairCount.Add(1)
	return nil
}

// reserve sizes a queue pair by what is left of the budget, and takes its part.
func (d *device) reserve(peerHost netip.Addr) (reservation, error) {
	size := &d.size
	r := reservation{peerHost: peerHost, sends: size.Shallow, receives: d.pools.Receives.Offer()}
	recvDepth := r.receives.RecvDepth
	r.price = size.QueuePrice(size.Shallow, recvDepth) + recvDepth*size.BufferPrice
	if d.pools.Slabs.Usage().Bytes > 0 {
		r.price += sizing.Slab
	}
	if err := d.pinned.Admit(r.price); err != nil {
		return r, err
	}
	if extra := size.QueuePrice(size.Deep, recvDepth) - size.QueuePrice(size.Shallow, recvDepth); d.pinned.DeepQueues.Take(extra) {
		r.sends, r.deepPrice = size.Deep, extra
	}
	rings := size.QPBytes(r.sends, recvDepth)
	if err := d.pinned.Pin(rings); err != nil {
		d.unreserve(r)
		return r, err
	}
	r.ringBytes = rings
	return r, nil
}

func (d *device) unreserve(r reservation) {
	d.pinned.Give(r.ringBytes)
	d.pinned.Admission.Give(r.price)
	d.pinned.DeepQueues.Give(r.deepPrice)
}

// cqFor returns the emptiest CQ, or a new one if that is full or if another core
// could work beside it.
func (d *device) cqFor(entries int) (*completionQueue, error) {
	var best *completionQueue
	for _, cq := range d.cqs {
		if cq.free >= entries && (best == nil || cq.free > best.free) {
			best = cq
		}
	}
	if best != nil && len(d.cqs) >= min(d.size.WantedCQs(runtime.GOMAXPROCS(0)), len(d.queuePairs)+1) {
		return best, nil
	}
	cq, err := d.addCQ(entries)
	if err != nil && best != nil {
		return best, nil
	}
	return cq, err
}

func (d *device) addCQ(entries int) (*completionQueue, error) {
	// Every receive of the SRQ could complete on any one CQ.
	free := d.size.CQEntries - d.size.MaxSRQDepth
	if len(d.cqs) >= d.attr.MaxCQ || free < entries {
		return nil, &ibv.LimitError{Limit: "completion queue entries on " + d.attr.Name, Remedy: "close connections"}
	}
	cq, err := newCompletionQueue(d, len(d.cqs)%max(d.attr.CompletionVectors, 1), free)
	if err == nil {
		d.cqs = append(d.cqs, cq)
	}
	return cq, err
}

// dismiss undoes admit, and keeps the queue pair's counts.
func (d *device) dismiss(q *QueuePair, counts stats.Counters) {
	d.mu.Lock()
	defer d.mu.Unlock()
	q.cq.free += q.reserved.cqEntries()
	d.unreserve(q.reserved)
	d.ended.Add(counts)
	delete(d.queuePairs, q)
	d.queuePairCount.Add(-1)
}
