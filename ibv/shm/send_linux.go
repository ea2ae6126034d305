package shm

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

// sender is the outgoing half of a link.
type sender struct {
	// hasWaitingSends says that turn is set. It is apart from mu, since Poll reads it.
	hasWaitingSends atomic.Bool
	_               [64]byte

	mu sync.Mutex
	// next is the peer's next receive, and posted its count when last read.
	next, posted uint64
	// turn is the QP whose queued send goes next, in a ring of all that have one.
	turn     *qp
	recentMR *mr
	rnrCount atomic.Uint64
}

// A postedSend is what a send's completion needs.
type postedSend struct {
	id       uint64
	sequence uint32
	signaled bool
	probe    bool
}

// outcome is what became of an attempt to deliver a message.
type outcome uint8

const (
	delivered outcome = iota
	noReceive
	tooLong
	// unreadable says that the message's own memory faulted. Nothing was published.
	unreadable
)

func (q *qp) PostSend(requests []ibv.SendRequest) (n int, err error) {
	l := q.link
	l.tx.mu.Lock()
	before := l.tx.next
	if l.canResumeSends() {
		l.deliverWaitingSends()
	}
	for ; n < len(requests); n++ {
		if err = q.post(&requests[n]); err != nil {
			break
		}
	}
	if l.tx.turn != nil && !l.tx.hasWaitingSends.Load() {
		l.deliverWaitingSends()
	}
	sent := l.tx.next != before
	l.tx.mu.Unlock()
	if sent {
		l.peerCQ.ring()
	}
	return n, err
}

func (q *qp) post(r *ibv.SendRequest) error {
	l := q.link
	size := 0
	for i := range r.List {
		size += len(r.List[i].Buf)
	}
	inline, probe := r.Flags&ibv.SendInline != 0, r.Op == ibv.OpProbe
	switch {
	case q.state == qpUnconnected || q.state == qpClosed:
		return invalid("the QP is not connected")
	case r.Op != ibv.OpSend && (!probe || len(r.List) != 0):
		return invalid("a send is an OpSend, or an OpProbe with no list")
	case len(r.List) > q.maxSGE:
		return invalid("a gather list of %d is longer than MaxSGE, %d", len(r.List), q.maxSGE)
	case inline && size > maxInline || uint(size) > arenaSize:
		return invalid("a message of %d bytes is too long", size)
	case q.sequence-q.retired.Load() >= q.depth:
		return exhausted("the send queue is full at %d requests", q.depth)
	}
	q.sequence++
	t := postedSend{r.ID, q.sequence, r.Flags&ibv.SendSignaled != 0, probe}

	var status ibv.Status
	switch {
	case q.state == qpFailed:
		status = ibv.StatusFlushed
	case q.state == qpOrphaned:
		status = ibv.StatusRetryExceeded
	case !inline && !q.registered(r.List):
		status = ibv.StatusLocalProtection
	case q.state == qpHeld || q.waiting.first != nil || l.tx.turn != nil && !probe && q.rnrTimeout != 0:
		return q.enqueue(t, r.List, size)
	case probe:
		q.complete(t)
		return nil
	default:
		switch l.deliver(q.num, r.List, size) {
		case delivered:
			q.complete(t)
			return nil
		case unreadable:
			return q.undoPost()
		case tooLong:
			status = ibv.StatusRemoteInvalidRequest
		case noReceive:
			if q.rnrTimeout != 0 || l.ended() {
				return q.enqueue(t, r.List, size)
			}
			l.tx.rnrCount.Add(1)
			status = ibv.StatusRNRRetryExceeded
		}
	}
	if q.state != qpFailed {
		q.fail(ibv.StatusFlushed)
	}
	q.completeFailed(t, status)
	return nil
}

// undoPost undoes the post of a request whose memory faults.
func (q *qp) undoPost() error {
	q.sequence--
	return unix.EFAULT
}

func (q *qp) registered(list []ibv.SGE) bool {
	for i := range list {
		if _, ok := q.link.memory.locate(q.pd, &list[i], &q.link.tx.recentMR); !ok {
			return false
		}
	}
	return true
}

func (q *qp) complete(t postedSend) {
	if t.signaled {
		q.cq.push(q.completion(t))
	}
}

func (q *qp) completeFailed(t postedSend, status ibv.Status) {
	c := q.completion(t)
	q.link.rx.mu.Lock()
	c.status, c.after = status, q.cutoff
	q.link.rx.mu.Unlock()
	q.cq.push(c)
}

func (q *qp) completion(t postedSend) sendCompletion {
	c := sendCompletion{qp: q, id: t.id, sequence: t.sequence, op: ibv.OpSend}
	if t.probe {
		c.op = ibv.OpWrite
	}
	return c
}

// deliver claims the peer's next receive, copies and publishes. The caller
// holds tx.mu, and rings the peer afterwards.
func (l *link) deliver(num uint32, list []ibv.SGE, size int) outcome {
	if size <= slotPayload {
		return l.publish(num, list, size)
	}
	l.peer.copying.Store(1)
	result := l.publish(num, list, size)
	l.peer.copying.Store(0)
	return result
}

func (l *link) publish(num uint32, list []ibv.SGE, size int) outcome {
	tx, peer := &l.tx, &l.peer
	if (tx.next >= tx.posted || tx.next < peer.floor.Load()) && !l.findReceive() || l.ended() {
		return noReceive
	}
	i := tx.next % recvSlots
	descriptor := atomic.LoadUint64(&peer.descriptors[i])
	offset, length := descriptor&(1<<32-1), descriptor>>32
	if offset+length > arenaSize {
		l.end(violation("receive %d has offset %d and length %d", tx.next, offset, length))
		return noReceive
	}
	s, result := &peer.slots[i], delivered
	into := s.payload[:]
	if size > slotPayload {
		into = peer.arena[offset : offset+length]
		if err := peer.open(int(offset + length)); err != nil {
			l.end(err)
			return noReceive
		}
	}
	if uint64(size) > length {
		result = tooLong
	} else if fault, ok := gather(into, list); !ok {
		if !containsAddress(into, fault) {
			return unreadable
		}
		l.end(commitLimit.Reached(unix.ENOMEM))
		return noReceive
	}
	s.qp, s.length = num, uint32(size)
	tx.next++
	raceRelease()
	s.stamp.Store(tx.next)
	return result
}

// findReceive reads the peer's indices again, and says whether it has a receive.
func (l *link) findReceive() bool {
	tx := &l.tx
	// Read in this order, floor is never too old for posted.
	posted := l.peer.posted.Load()
	next := max(tx.next, l.peer.floor.Load())
	if posted < tx.posted || posted > next && posted-next > recvSlots || next > 1<<62 {
		l.end(violation("its count of receives went from %d to %d, with %d used", tx.posted, posted, next))
		return false
	}
	tx.next, tx.posted = next, posted
	return next < posted
}
