package ibvtest

import (
	"cmp"
	"slices"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// defaultRNRDelay is the RNR timer that the connection manager sets.
const defaultRNRDelay = 655 * time.Millisecond

// An obstacle is what keeps a QP's next request from its peer.
type obstacle uint8

const (
	noObstacle obstacle = iota
	noAnswer
	noReceive
	// refused says that a request failed, and its completion is on the way.
	refused
)

// startSending makes the QP send what it can.
func (q *qp) startSending() {
	if !q.f.delayed {
		for q.step() {
			continue
		}
	} else if !q.sendDue {
		q.sendDue = true
		q.f.later(q.sendTask)
	}
}

func (q *qp) sendSome() {
	q.sendDue = false
	for q.step() {
		if q.f.chance(2) {
			q.startSending()
			return
		}
	}
}

// unsent returns the oldest request that has not left the send queue, or nil.
func (q *qp) unsent() *request {
	if i := int(q.executed - q.retired); i < q.sq.len {
		return *q.sq.at(i)
	}
	return nil
}

// step moves one request one stage on, and reports whether it could.
func (q *qp) step() bool {
	r := q.unsent()
	if q.blocked == refused || q.dev.dead {
		return false
	}
	canDrain := q.socket.len > 0 && q.blocked == noObstacle
	if r != nil && q.dev.adapter.iWARP && r.op <= ibv.OpProbe && (!canDrain || !q.f.chance(4)) {
		q.bufferLocally(r)
		return true
	}
	if canDrain {
		return q.drainOne()
	}
	if r == nil || q.blocked != noObstacle {
		return false
	}
	status, done := q.deliver(r)
	if done {
		q.finish(r, status)
	}
	return done
}

// finish records the outcome of the oldest unsent request, for its
// acknowledgement to report.
func (q *qp) finish(r *request, status ibv.Status) {
	if q.failed() {
		return // delivering it broke the QP, and it is flushed
	}
	if r.flags&ibv.SendFence != 0 {
		q.f.watch(r)
	}
	r.status = status
	q.executed++
	if status != ibv.StatusSuccess {
		q.block(refused)
	}
	if !q.f.delayed {
		q.ackOne()
	} else if !q.ackDue {
		q.ackDue = true
		q.f.later(q.ackTask)
	}
}

func (q *qp) ackOne() {
	status := (*q.sq.at(int(q.completed - q.retired))).status
	q.complete(status)
	if status != ibv.StatusSuccess {
		q.enterError()
	}
}

func (q *qp) ackSome() {
	for q.completed < q.executed && !q.dev.dead {
		if q.ackOne(); q.f.chance(3) {
			q.f.later(q.ackTask)
			return
		}
	}
	q.ackDue = false
}

// bufferLocally completes an iWARP send, which TCP then delivers.
func (q *qp) bufferLocally(r *request) {
	kept := r.size
	if q.f.cfg.SkipPayload {
		kept = min(kept, headSize)
	}
	buffered := q.f.newRequest(r.id, r.op, r.flags&ibv.SendInline)
	buffered.size, buffered.copied = r.size, slices.Grow(buffered.copied, kept)[:kept]
	buffered.pieces = append(buffered.pieces, piece{mem: buffered.copied})
	r.gather(buffered.copied)
	q.socket.push(buffered)
	q.finish(r, ibv.StatusSuccess)
}

func (q *qp) drainOne() bool {
	status, done := q.deliver(*q.socket.at(0))
	switch {
	case !done:
		return false
	case status != ibv.StatusSuccess:
		q.breakSocket()
		return false
	}
	q.f.freeRequest(q.socket.pop())
	if q.draining && q.socket.len == 0 {
		q.endpoint.hangUp()
	}
	return true
}

func (q *qp) dropSocket() {
	for q.socket.len > 0 {
		q.f.freeRequest(q.socket.pop())
	}
	q.block(noObstacle)
}

// breakSocket ends an iWARP connection over a send that has already completed.
func (q *qp) breakSocket() {
	q.dropSocket()
	q.fault()
	q.endpoint.hangUp()
	q.f.inOrder(&q.endpoint.inbox, q.endpoint.onDisconnect)
}

// reaches reports whether the peer would answer r now. A QP has a peer
// from StateReadyToReceive on.
func (q *qp) reaches(r *request) bool {
	p := q.peer
	return p != nil && p.peer == q && !p.failed() && p.recvPSN == q.sendPSN &&
		!p.dev.dead && !p.cq.dead && p.port.carries() && q.port.carries() && p.port.fits(r) && q.port.fits(r)
}

func (q *qp) block(why obstacle) {
	q.blocked = why
	q.wait++
}

// blockFor waits behind an obstacle, and fails the request if that is still
// there after limit. Zero waits for ever.
func (q *qp) blockFor(why obstacle, limit time.Duration, status ibv.Status) {
	q.block(why)
	if limit == 0 {
		return
	}
	wait := q.wait
	q.f.timeouts.after(limit, func() {
		switch {
		case q.wait != wait || q.dev.dead:
		case q.socket.len > 0:
			q.breakSocket()
		default:
			q.finish(q.unsent(), status)
		}
	})
}

// recheckObstacle looks at an obstacle again after the peer or the link has changed.
func (q *qp) recheckObstacle() {
	r := q.unsent()
	if q.socket.len > 0 {
		r = *q.socket.at(0)
	}
	if r != nil && (q.blocked == noAnswer && q.reaches(r) || q.blocked == noReceive && !q.reaches(r)) {
		q.block(noObstacle)
		q.startSending()
	}
}

// awaitReceive joins the line for the peer's receives.
func (q *qp) awaitReceive() {
	var limit time.Duration
	if q.rnrRetry != ibv.EndlessRNRRetry {
		limit = time.Duration(q.rnrRetry) * cmp.Or(q.peer.rnrDelay, defaultRNRDelay)
	}
	q.blockFor(noReceive, limit, ibv.StatusRNRRetryExceeded)
	q.peer.rq.waiters.push(waiter{q, q.wait})
}

// takeTurn sends one message ahead of the others in the line.
func (q *qp) takeTurn() {
	q.block(noObstacle)
	q.hasTurn = true
	q.step()
	q.hasTurn = false
	q.startSending()
}
