package buffers

import (
	"math"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
	"github.com/rsock-go/rnet/rsock/ring"
)

// ownQueues gives each queue pair a posted buffer for every credit.
type ownQueues struct{ *Pools }

// Offer gives each a small part of what is left, so that many fit.
func (o ownQueues) Offer() Offer {
	left := min(o.pinned.Admission.Left()/int64(o.size.BufferPrice), o.pinned.Left()/int64(o.size.Stride()))
	n := max(int(min(left/32, int64(o.size.Credits))), credits.Min)
	return Offer{Credits: n, RecvDepth: n}
}

func (o ownQueues) Open(qp ibv.QP, offer Offer, _ *Batch, _ func()) (ReceiveQueue, error) {
	var buffers []*Buffer
	for cursor := 0; len(buffers) < offer.RecvDepth; {
		var err error
		if buffers, err = o.Recv.get(buffers, offer.RecvDepth-len(buffers), math.MaxInt); err == nil {
			break
		}
		holder := o.Recv.nextHolder(&cursor)
		if holder == nil {
			o.Recv.Put(buffers...)
			return nil, err
		}
		holder.Evict()
	}
	q := &ownQueue{pools: o.Pools, qp: qp}
	q.posted.Resize(len(buffers))
	for _, b := range buffers {
		q.Recycle(b)
	}
	return q, nil
}

// The queues share nothing but the pool.
func (ownQueues) Replenish(*Batch, int) error { return nil }
func (ownQueues) Discard(*Batch, uint64)      {}
func (ownQueues) start(func(ibv.Event)) error { return nil }
func (ownQueues) shrink() bool                { return false }
func (ownQueues) stop()                       {}

type ownQueue struct {
	pools *Pools
	qp    ibv.QP
	// posted are the buffers on the queue, and requests those about to be.
	posted   ring.Ring[*Buffer]
	requests []ibv.RecvRequest
}

func (q *ownQueue) Take(id uint64) *Buffer {
	if _, b, ok := q.posted.Oldest(); ok && b.id == id {
		q.posted.Free()
		return b
	}
	return nil
}

// Keep posts another buffer in b's place, unless readers have their share.
func (q *ownQueue) Keep(b *Buffer) bool {
	other := q.pools.Recv.replace(b, q.pools.size.Spare)
	if other != nil {
		q.Recycle(other)
	}
	return other != nil
}

func (q *ownQueue) Recycle(b *Buffer) {
	q.posted.Allocate(b)
	q.requests = append(q.requests, b.recvRequest())
}

func (q *ownQueue) Post() (err error) {
	if len(q.requests) > 0 {
		_, err = q.qp.PostRecv(q.requests)
		q.requests = q.requests[:0]
	}
	return err
}

// The share is every credit, for good.
func (q *ownQueue) Share() int    { return q.posted.Cap() }
func (*ownQueue) Grip() wire.Grip { return wire.Loose }
func (*ownQueue) Grow()           {}
func (*ownQueue) Review()         {}
func (*ownQueue) Settle(int)      {}
func (*ownQueue) Unbacked() int   { return 0 }

func (q *ownQueue) Close() {
	for b, ok := q.posted.Free(); ok; b, ok = q.posted.Free() {
		q.pools.Recv.Put(b)
	}
}
