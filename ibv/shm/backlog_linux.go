package shm

import (
	"math"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// A backlog is a QP's sends that wait for a receive at the peer, bounded by
// its send depth. It is guarded by tx.mu.
type backlog struct {
	first, last *queuedSend
	// previous and next place the QP in the link's rotation, or are nil.
	previous, next *qp
	// timer runs for the first send, unless the peer's patience is endless.
	timer *time.Timer
}

type queuedSend struct {
	ticket
	message [1]ibv.SGE
	next    *queuedSend
}

var queuedSends = sync.Pool{New: func() any { return new(queuedSend) }}

func (b *backlog) pop() {
	s := b.first
	if b.first = s.next; b.first == nil {
		b.last = nil
	}
	s.next = nil
	queuedSends.Put(s)
	if b.timer != nil {
		b.timer.Stop()
		b.timer = nil
	}
}

func (q *qp) enqueue(t ticket, list []ibv.SGE, size int) error {
	s, _ := queuedSends.Get().(*queuedSend)
	s.ticket = t
	s.message[0].Buf = slices.Grow(s.message[0].Buf[:0], size)[:size]
	if _, ok := gather(s.message[0].Buf, list); !ok {
		queuedSends.Put(s)
		return q.takeBack()
	}
	if q.state == qpReady && !t.probe {
		q.link.tx.rnrCount.Add(1)
	}
	b := &q.backlog
	if b.last != nil {
		b.last.next, b.last = s, s
		return nil
	}
	b.first, b.last = s, s
	if q.state == qpReady {
		q.joinRotation()
		q.startPatience()
	}
	return nil
}

// startPatience fails the first queued send if it outwaits the peer's RNR retries.
func (q *qp) startPatience() {
	if q.patience == math.MaxInt64 || q.patience == 0 {
		return
	}
	l, sequence := q.link, q.backlog.first.sequence
	q.backlog.timer = time.AfterFunc(q.patience, func() {
		l.tx.mu.Lock()
		defer l.tx.mu.Unlock()
		waiting := func() bool {
			return q.state == qpReady && q.backlog.first != nil && q.backlog.first.sequence == sequence
		}
		if !waiting() {
			return
		}
		l.drainBacklog()
		l.peerCQ.ring()
		if waiting() {
			q.fail(ibv.StatusRNRRetryExceeded)
		}
	})
}

// joinRotation puts the QP last in line.
func (q *qp) joinRotation() {
	tx, b := &q.link.tx, &q.backlog
	if tx.turn == nil {
		tx.turn, b.previous, b.next = q, q, q
		return
	}
	b.previous, b.next = tx.turn.backlog.previous, tx.turn
	b.previous.backlog.next, b.next.backlog.previous = q, q
}

func (q *qp) leaveRotation() {
	tx, b := &q.link.tx, &q.backlog
	switch b.next {
	case nil:
		return
	case q:
		tx.turn = nil
		tx.backlogged.Store(false)
	default:
		b.previous.backlog.next, b.next.backlog.previous = b.next, b.previous
		if tx.turn == q {
			tx.turn = b.next
		}
	}
	b.previous, b.next = nil, nil
}

// backlogDue says whether sends are queued and the peer has posted since.
func (l *link) backlogDue() bool { return l.tx.backlogged.Load() && l.peer.starved.Load() == 0 }

func (l *link) resumeSends() {
	l.tx.mu.Lock()
	before := l.tx.next
	l.drainBacklog()
	sent := l.tx.next != before
	l.tx.mu.Unlock()
	if sent {
		l.peerCQ.ring()
	}
}

// drainBacklog delivers one message of each QP in turn, until none is left or
// the peer has been asked to ring when it posts. The caller holds tx.mu.
func (l *link) drainBacklog() {
	for tx := &l.tx; tx.turn != nil; {
		q := tx.turn
		s, result := q.backlog.first, delivered
		if !s.probe {
			result = l.deliver(q.num, s.message[:], len(s.message[0].Buf))
		}
		switch result {
		case noReceive:
			// Ask, then look again, so that a receive posted in between is not missed.
			tx.backlogged.Store(true)
			l.peer.starved.Store(1)
			if l.ended() || !l.findReceive() {
				return
			}
		case tooLong:
			q.fail(ibv.StatusRemoteInvalidRequest)
		case unreadable:
			q.fail(ibv.StatusLocalProtection)
		case delivered:
			q.complete(s.ticket)
			q.backlog.pop()
			if q.backlog.first == nil {
				q.leaveRotation()
			} else {
				tx.turn = q.backlog.next
				q.startPatience()
			}
		}
	}
}
