package queuepair

import (
	"fmt"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/ring"
)

func isSend(wc *ibv.Completion) bool { return wc.ID&sendBit != 0 }

// Complete takes a run of completions from the poller, which does not hold the lock.
func (q *QueuePair) Complete(run []ibv.Completion) {
	if !q.mu.TryLock() {
		q.mu.LockInTurn()
	}
	q.Counts.Completions += uint64(len(run))
	data := q.sends.inFlight.Data
	for i := range run {
		if wc := &run[i]; isSend(wc) {
			q.sent(wc)
		} else {
			q.received(wc)
		}
	}
	if err := q.postReceives(); err != nil {
		q.Fail(failure.OfPost(err))
	}
	q.owner.OnCompletions(q.sends.inFlight.Data < data)
	q.mu.Unlock()
}

// sent frees the requests that a completion finishes.
func (q *QueuePair) sent(wc *ibv.Completion) {
	s, id := &q.sends, ring.ID(wc.ID)
	if wc.ID != q.sendID(id) {
		return // of an earlier queue pair with this number
	}
	succeeded := s.slots.Completed(id)
	if wc.Status != ibv.StatusSuccess {
		q.requestFailed(wc)
		// Requests end in order, so those before the first to fail succeeded.
		// A flush proves nothing: a device may skip the unsignaled ones.
		if succeeded--; s.failed || wc.Status == ibv.StatusFlushed {
			succeeded = 0
		}
		s.failed = true
	}
	for range succeeded {
		slot, _ := s.slots.Free()
		q.retire(slot)
	}
}

func (q *QueuePair) received(wc *ibv.Completion) {
	b := q.receives.Take(wc.ID)
	if b == nil {
		return // of an earlier queue pair with this number
	}
	var (
		kept bool
		err  error
	)
	switch {
	case wc.Status != ibv.StatusSuccess:
		q.discarding = true
		q.requestFailed(wc)
	case q.discarding:
	case wc.Op != ibv.OpRecv || int(wc.Len) > len(b.Buf):
		err = fmt.Errorf("a receive completed as operation %d with %d bytes", wc.Op, wc.Len)
	default:
		kept, err = q.owner.OnMessage(b.Buf[:wc.Len], b)
	}
	if err != nil {
		q.discarding = true
		q.Fail(&failure.ProtocolError{Err: err})
	}
	if !kept {
		q.receives.Recycle(b)
	}
}

// Keep reports whether the owner, in OnMessage, may keep b. It then puts b in the
// receive pool itself, by OnEnded at the latest.
func (q *QueuePair) Keep(b *buffers.Buffer) bool { return q.state == Open && q.receives.Keep(b) }

// Share is how many of its credits the peer may use for data.
func (q *QueuePair) Share() int { return q.receives.Share() }

// Grip is how strictly the share holds.
func (q *QueuePair) Grip() wire.Grip { return q.receives.Grip() }

// GrowShare raises the share, as far as is fair and receives can be posted for it.
func (q *QueuePair) GrowShare() {
	if q.state == Open {
		q.receives.Grow()
	}
}

// SettleShare says that the peer has seen a lower share, and keeps to most.
func (q *QueuePair) SettleShare(most int) { q.receives.Settle(most) }

// reviewShare hears the device's receives, without the lock.
func (q *QueuePair) reviewShare() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.state == Open {
		q.receives.Review()
		q.owner.OnShare()
	}
}

func (q *QueuePair) postReceives() error {
	if q.state >= Draining {
		return nil
	}
	return q.receives.Post()
}

// requestFailed counts as flushed what fails only because the connection has
// ended, so that the other statuses always mean a fault.
func (q *QueuePair) requestFailed(wc *ibv.Completion) {
	symptom, status := failure.OfCompletion(&q.device.attr, wc, isSend(wc)), wc.Status
	if failure.Ordinary(symptom) || failure.Ordinary(q.cause.Err()) {
		status = ibv.StatusFlushed
	}
	q.device.countFailure(status)
	q.Fail(symptom)
}
