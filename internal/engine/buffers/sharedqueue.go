package buffers

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/sizing"
)

// A sharedQueue keeps a device's SRQ filled to a depth that backs its queue pairs'
// shares. Where their floors are too many for that, the depth follows the traffic,
// and a send may find no receive and be tried again.
type sharedQueue struct {
	*Pools
	srq       ibv.SRQ
	ringBytes int
	// missing is the depth less the receives posted and not yet polled.
	missing atomic.Int32
	// ranLow asks the next refill for a deeper queue.
	ranLow atomic.Bool

	mu sync.Mutex
	shares
	depth int
	// deepened says that the queue ran low since the last sweep.
	deepened bool
	buffers  []*Buffer
	requests []ibv.RecvRequest
	// cursor is where the search for a holder to evict goes on.
	cursor int
}

func (q *sharedQueue) start(onEvent func(ibv.Event)) error {
	if err := q.pinned.Pin(q.size.SRQBytes()); err != nil {
		return err
	}
	q.ringBytes = q.size.SRQBytes()
	srq, err := q.pd.CreateSRQ(ibv.SRQConfig{Depth: q.size.MaxSRQDepth, Discardable: true, Lead: q.size.Lead, OnEvent: func(e ibv.Event) {
		if e.Type == ibv.EventSRQLimit {
			q.ranLow.Store(true)
		}
		onEvent(e)
	}})
	if err != nil {
		return err
	}
	q.srq = srq
	q.mu.Lock()
	defer q.mu.Unlock()
	q.busy, q.loose = map[*sharedReceives]struct{}{}, map[*sharedReceives]struct{}{}
	q.setDepth(q.size.SRQDepth)
	shortage, err := q.post()
	if err == nil {
		err = q.armLimit()
	}
	return errors.Join(shortage, err)
}

func (q *sharedQueue) stop() {
	if q.srq != nil {
		_ = q.srq.Close()
	}
	q.pinned.Give(q.ringBytes)
}

func (q *sharedQueue) Offer() Offer {
	return Offer{Credits: q.size.Credits, SRQ: q.srq, RNRRetry: ibv.EndlessRNRRetry}
}

func (q *sharedQueue) Open(_ ibv.QP, _ Offer, batch *Batch, review func()) (ReceiveQueue, error) {
	r := &sharedReceives{queue: q, batch: batch, share: share{review: review}}
	r.join()
	return r, nil
}

// sharedReceives is a queue pair's view of the SRQ, which Replenish keeps filled.
type sharedReceives struct {
	queue *sharedQueue
	batch *Batch
	// taken counts the messages since the share was last seen to be needed.
	taken uint64
	share
}

func (r *sharedReceives) Take(id uint64) *Buffer {
	r.taken++
	return r.queue.Recv.lookup(id)
}

func (r *sharedReceives) Keep(*Buffer) bool { return true }
func (r *sharedReceives) Recycle(b *Buffer) { r.batch.spent = append(r.batch.spent, b) }
func (r *sharedReceives) Post() error       { return nil }

func (q *sharedQueue) Discard(batch *Batch, id uint64) {
	if b := q.Recv.lookup(id); b != nil {
		batch.spent = append(batch.spent, b)
	}
}

// Replenish replaces receives before their credits go back. When the pool is at
// its limit, it has buffers for that only in the second call.
func (q *sharedQueue) Replenish(batch *Batch, receives int) error {
	missing := q.missing.Load()
	if receives > 0 {
		missing = q.missing.Add(int32(receives))
		// Not every device has the limit event, and a long burst says as much.
		if batch.burst += receives; batch.burst > 4*q.size.SRQDepth {
			batch.burst = 0
			q.ranLow.Store(true)
		}
	}
	due := int(missing) >= min(sizing.RefillBatch, q.size.SRQDepth/4) || q.ranLow.Load()
	if len(batch.spent) >= sizing.RefillBatch || due && len(batch.spent) > 0 {
		q.Flush(batch)
	} else if len(batch.spent) > 0 && q.Recv.sparse.Load() {
		q.sweeper.start()
	}
	for due {
		holder, err := q.refill()
		if holder == nil {
			return err
		}
		holder.Evict()
	}
	return nil
}

// refill posts what is missing. If slow readers hold the buffers for that, it
// returns one of them.
func (q *sharedQueue) refill() (holder *Holder, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	deepen := q.ranLow.Swap(false)
	if deepen {
		// No more can arrive at once than the queue pairs have shares for.
		useful := q.slack() + q.held + q.floors()
		q.setDepth(max(min(2*q.depth, useful, q.size.MaxSRQDepth), q.depth))
		q.deepened = true
		q.sweeper.start()
	}
	if _, err = q.post(); err == nil && deepen {
		err = q.armLimit()
	}
	if err != nil || q.missing.Load() <= 0 {
		return nil, err
	}
	if holder = q.Recv.nextHolder(&q.cursor); holder == nil {
		// Readers may have just given theirs back, and an empty queue brings no
		// completion to try again on.
		_, err = q.post()
	}
	return holder, err
}

// post hands the device as many of the missing receives as the pool has
// buffers for. shortage says why it had too few.
func (q *sharedQueue) post() (shortage, err error) {
	missing := int(q.missing.Load())
	if missing <= 0 {
		return nil, nil
	}
	q.buffers, shortage = q.Recv.get(q.buffers[:0], missing, q.depth+q.size.Spare)
	if len(q.buffers) == 0 {
		return shortage, nil
	}
	q.requests = slices.Grow(q.requests[:0], len(q.buffers))[:len(q.buffers)]
	for i, b := range q.buffers {
		r := &q.requests[i]
		r.ID, r.Buf, r.Key = b.id, b.Buf, b.Key
	}
	n, err := q.srq.PostRecv(q.requests)
	q.missing.Add(int32(-n))
	return shortage, err
}

func (q *sharedQueue) setDepth(depth int) {
	q.missing.Add(int32(depth - q.depth))
	q.depth = depth
}

func (q *sharedQueue) armLimit() error {
	if err := q.srq.ArmLimit(max(q.depth/8, 1)); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

// shrink halves a depth that the traffic no longer needs. Posted receives leave
// only by being used. It also has the shares reviewed.
func (q *sharedQueue) shrink() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.deepened {
		q.setDepth(max(q.depth/2, min(q.neededDepth(), q.depth)))
	}
	q.deepened = false
	if q.contended() {
		q.sweepShares()
	}
	return q.depth > q.neededDepth() || q.contended()
}
