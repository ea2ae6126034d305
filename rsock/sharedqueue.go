package rsock

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
)

// A sharedQueue keeps a device's SRQ filled to a depth that follows the traffic.
type sharedQueue struct {
	device    *device
	srq       ibv.SRQ
	ringBytes int
	// missing is the depth less the receives posted and not yet polled.
	missing atomic.Int32
	// ranLow asks the next refill for a deeper queue.
	ranLow atomic.Bool

	mu    sync.Mutex
	depth int
	// pressed says that the queue ran low since the last sweep.
	pressed  bool
	buffers  []*buffer
	requests []ibv.RecvRequest
	// hand is where the search for a buffer to evict goes on.
	hand int
}

func (q *sharedQueue) open() error {
	d := q.device
	if err := d.memory.pin(d.size.srqBytes()); err != nil {
		return err
	}
	q.ringBytes = d.size.srqBytes()
	srq, err := d.pd.CreateSRQ(ibv.SRQConfig{Depth: d.size.maxSRQDepth, OnEvent: d.onEvent})
	if err != nil {
		return err
	}
	q.srq = srq
	q.mu.Lock()
	defer q.mu.Unlock()
	q.setDepth(d.size.srqDepth)
	shortage, err := q.post()
	if err == nil {
		err = q.armLimit()
	}
	return errors.Join(shortage, err)
}

func (q *sharedQueue) close() {
	if q.srq != nil {
		_ = q.srq.Close()
	}
	q.device.memory.give(q.ringBytes)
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

// taken accounts for n polled receives, and reports whether to refill.
func (q *sharedQueue) taken(n int) bool {
	q.missing.Add(int32(n))
	return q.refillDue()
}

func (q *sharedQueue) refillDue() bool {
	return int(q.missing.Load()) >= min(refillBatch, q.device.size.srqDepth/4) || q.ranLow.Load()
}

// refill posts what is missing. Where slow readers hold the buffers for it,
// their bytes move to ordinary memory. The caller holds no connection's lock.
func (q *sharedQueue) refill() error {
	for {
		victim, err := q.refillOnce()
		if victim == nil {
			return err
		}
		victim.evict()
	}
}

func (q *sharedQueue) refillOnce() (victim *stream, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	deepen := q.ranLow.Swap(false)
	if deepen {
		d := q.device
		// No more can arrive at once than the connections have credits for.
		useful := int(d.connCount.Load())*d.size.credits + refillBatch
		q.setDepth(max(min(2*q.depth, useful, d.size.maxSRQDepth), q.depth))
		q.pressed = true
		d.sweeper.start()
	}
	if _, err = q.post(); err == nil && deepen {
		err = q.armLimit()
	}
	if err != nil || q.missing.Load() <= 0 {
		return nil, err
	}
	if victim = q.device.receives.nextHolder(&q.hand); victim == nil {
		// Readers may have just given theirs back, and an empty queue brings no
		// completion to try again on.
		_, err = q.post()
	}
	return victim, err
}

// post hands the device as many of the missing receives as the pool has
// buffers for. shortage says why it had too few.
func (q *sharedQueue) post() (shortage, err error) {
	d, missing := q.device, int(q.missing.Load())
	if missing <= 0 {
		return nil, nil
	}
	q.buffers, shortage = d.receives.get(q.buffers[:0], missing, q.depth+d.size.spare)
	if len(q.buffers) == 0 {
		return shortage, nil
	}
	q.requests = q.requests[:0]
	for _, b := range q.buffers {
		q.requests = append(q.requests, b.recvRequest())
	}
	n, err := q.srq.PostRecv(q.requests)
	q.missing.Add(int32(-n))
	return shortage, err
}

// relax halves a depth that the traffic no longer needs, and reports whether it
// is still above where it began. Posted receives leave only by being used.
func (q *sharedQueue) relax() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.pressed {
		q.setDepth(max(q.depth/2, q.device.size.srqDepth))
	}
	q.pressed = false
	return q.depth > q.device.size.srqDepth
}

// nextHolder returns a connection with unread bytes in one of the pool's
// buffers, searching on from *hand so that each has its turn.
func (p *pool) nextHolder(hand *int) *stream {
	chunks := p.chunks()
	for range len(chunks) {
		*hand = (*hand + 1) % len(chunks)
		if chunk := chunks[*hand]; chunk != nil {
			for i := range chunk.buffers {
				if c := chunk.buffers[i].holder.Load(); c != nil {
					return c
				}
			}
		}
	}
	return nil
}
