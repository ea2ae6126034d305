package shm

import (
	"math"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// waitingSends are a QP's sends that found the peer's receiver not ready (RNR),
// bounded by its send depth. They are guarded by tx.mu.
type waitingSends struct {
	first, last *waitingSend
	// previous and next place the QP in the link's rotation, or are nil.
	previous, next *qp
	// timer runs for the first send, unless the peer's RNR retry is endless.
	timer *time.Timer
}

type waitingSend struct {
	postedSend
	message [1]ibv.SGE
	next    *waitingSend
}

var waitingSendPool = sync.Pool{New: func() any { return new(waitingSend) }}

func (b *waitingSends) pop() {
	s := b.first
	if b.first = s.next; b.first == nil {
		b.last = nil
	}
	s.next = nil
	waitingSendPool.Put(s)
	if b.timer != nil {
		b.timer.Stop()
		b.timer = nil
	}
}

func (q *qp) enqueue(t postedSend, list []ibv.SGE, size int) error {
	s, _ := waitingSendPool.Get().(*waitingSend)
	s.postedSend = t
	s.message[0].Buf = slices.Grow(s.message[0].Buf[:0], size)[:size]
	if _, ok := gather(s.message[0].Buf, list); !ok {
		waitingSendPool.Put(s)
		return q.undoPost()
	}
	if q.state == qpReady && !t.probe {
		q.link.tx.rnrCount.Add(1)
	}
	q.unpublished.Add(1)
	b := &q.waiting
	if b.last != nil {
		b.last.next, b.last = s, s
		return nil
	}
	b.first, b.last = s, s
	if q.state == qpReady {
		q.joinRotation()
		q.startRNRTimer()
	}
	return nil
}

// startRNRTimer fails the first queued send if it outwaits the peer's RNR retries.
func (q *qp) startRNRTimer() {
	if q.rnrTimeout == math.MaxInt64 || q.rnrTimeout == 0 {
		return
	}
	l, sequence := q.link, q.waiting.first.sequence
	q.waiting.timer = time.AfterFunc(q.rnrTimeout, func() {
		l.tx.mu.Lock()
		defer l.tx.mu.Unlock()
		waiting := func() bool {
			return q.state == qpReady && q.waiting.first != nil && q.waiting.first.sequence == sequence
		}
		if !waiting() {
			return
		}
		l.deliverWaitingSends()
		l.peerCQ.ring()
		if waiting() {
			q.fail(ibv.StatusRNRRetryExceeded)
		}
	})
}

// joinRotation puts the QP last in line.
func (q *qp) joinRotation() {
	tx, b := &q.link.tx, &q.waiting
	if tx.turn == nil {
		tx.turn, b.previous, b.next = q, q, q
		return
	}
	b.previous, b.next = tx.turn.waiting.previous, tx.turn
	b.previous.waiting.next, b.next.waiting.previous = q, q
}

func (q *qp) leaveRotation() {
	tx, b := &q.link.tx, &q.waiting
	switch b.next {
	case nil:
		return
	case q:
		tx.turn = nil
		tx.hasWaitingSends.Store(false)
	default:
		b.previous.waiting.next, b.next.waiting.previous = b.next, b.previous
		if tx.turn == q {
			tx.turn = b.next
		}
	}
	b.previous, b.next = nil, nil
}

// canResumeSends says whether sends are queued and the peer has posted since.
func (l *link) canResumeSends() bool {
	return l.tx.hasWaitingSends.Load() && l.peer.starved.Load() == 0
}

func (l *link) resumeSends() {
	l.tx.mu.Lock()
	before := l.tx.sent
	l.deliverWaitingSends()
	sent := l.tx.sent != before
	l.tx.mu.Unlock()
	if sent {
		l.peerCQ.ring()
	}
}

// deliverWaitingSends delivers one message of each QP in turn, until none is left or
// the peer has been asked to ring when it posts. The caller holds tx.mu.
func (l *link) deliverWaitingSends() {
	for tx := &l.tx; tx.turn != nil; {
		q := tx.turn
		s, result := q.waiting.first, delivered
		if !s.probe {
			result = l.deliver(q.num, s.message[:], len(s.message[0].Buf))
		}
		switch result {
		case noReceive:
			// Ask, then look again, so that a receive posted in between is not missed.
			tx.hasWaitingSends.Store(true)
			l.peer.starved.Store(1)
			if l.ended() || !l.findReceive() {
				return
			}
		case tooLong:
			l.announceTooLong(q.num, len(s.message[0].Buf))
			q.fail(ibv.StatusRemoteInvalidRequest)
		case unreadable:
			q.fail(ibv.StatusLocalProtection)
		case delivered:
			q.unpublished.Add(-1)
			q.complete(s.postedSend)
			q.waiting.pop()
			if q.waiting.first == nil {
				q.leaveRotation()
			} else {
				tx.turn = q.waiting.next
				q.startRNRTimer()
			}
		}
	}
}
