package shm

import (
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

// unlockedCopy is the size from which a message is copied without the link's
// lock, so that other QPs can send meanwhile.
const unlockedCopy = 4 << 10

// slotsAhead is how far ahead of its use a slot is fetched.
const slotsAhead = 8

// sender is the outgoing half of a link.
type sender struct {
	// hasWaitingSends says that turn is set. It is apart from mu, since Poll reads it.
	hasWaitingSends atomic.Bool
	_               [64]byte

	mu sync.Mutex
	// sent counts the slots that have been stamped.
	sent  uint64
	meter meter
	// next is the peer's next receive, and posted and floor its own when last read.
	next, posted, floor uint64
	// spare holds the receives that were taken from the ring and not used. The last goes first.
	spare []claim
	// turn is the QP whose queued send goes next, in a ring of all that have one.
	turn      *qp
	recentMRs recentMRs
	rnrCount  atomic.Uint64
	// loans[i] is in the peer's lent[i], and lent counts those that are out.
	loans [loanSlots]loan
	lent  int
	// unlocked counts the copies that are under way without mu.
	unlocked int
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
	before := l.tx.sent
	if l.canResumeSends() {
		l.deliverWaitingSends()
	}
	for ; n < len(requests); n++ {
		if err = q.post(&requests[n], true); err != nil {
			break
		}
	}
	if l.tx.turn != nil && !l.tx.hasWaitingSends.Load() {
		l.deliverWaitingSends()
	}
	sent := l.tx.sent != before
	l.tx.mu.Unlock()
	if sent {
		l.peerCQ.ring()
	}
	return n, err
}

// post is called with tx.mu held, which it releases for a long copy if it may.
func (q *qp) post(r *ibv.SendRequest, mayUnlock bool) error {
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
	case inline && size > maxInline || uint(size) > maxArenaSize:
		return invalid("a message of %d bytes is too long", size)
	case q.sequence-q.retired.Load() >= q.depth:
		return exhausted("the send queue is full at %d requests", q.depth)
	case size >= unlockedCopy && mayUnlock && l.tx.turn == nil && q.state == qpReady && (inline || q.registered(r.List)):
		if done, err := q.postUnlocked(r, size); done {
			return err
		}
		return q.post(r, false)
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
			l.announceTooLong(q.num, size)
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

// postUnlocked copies a message to a receive without tx.mu. The request takes its
// place in the QP's order only afterwards, so unless it is done, nothing has changed.
func (q *qp) postUnlocked(r *ibv.SendRequest, size int) (done bool, err error) {
	l := q.link
	l.peer.copying.Add(1)
	c, ok := l.claimReceive()
	var into []byte
	if ok {
		into = l.bufferOf(c)
	}
	result := noReceive
	if len(into) >= size {
		l.tx.unlocked++
		l.tx.mu.Unlock()
		result = l.fill(into, r.List)
		l.tx.mu.Lock()
		l.tx.unlocked--
	}
	l.peer.copying.Add(^uint32(0))
	if result == delivered && q.publishFilled(c, size) {
		q.sequence++
		q.complete(postedSend{id: r.ID, sequence: q.sequence, signaled: r.Flags&ibv.SendSignaled != 0})
		return true, nil
	}
	if ok {
		l.giveBack(c)
	}
	if result == unreadable {
		return true, unix.EFAULT
	}
	return false, nil
}

// publishFilled publishes a message that is in the buffer of c, if it can go now.
func (q *qp) publishFilled(c claim, size int) bool {
	l := q.link
	if q.state != qpReady || q.waiting.first != nil || l.ended() || l.withdrawn(c) {
		return false
	}
	s := l.nextSlot()
	if size <= slotPayload && l.fill(s.payload[:], []ibv.SGE{{Buf: l.bufferOf(c)[:size]}}) != delivered {
		return false
	}
	l.stamp(s, c, q.num, size)
	return true
}

// TrySend leaves to PostSend the long messages, and the turns of those that wait.
func (q *qp) TrySend(header, data []byte) ibv.Delivery {
	l, size := q.link, len(header)+len(data)
	var list [2]ibv.SGE
	list[0].Buf, list[1].Buf = header, data
	sent := false
	l.tx.mu.Lock()
	switch {
	case q.state != qpReady || l.tx.turn != nil || size >= unlockedCopy:
	case size > slotPayload:
		sent = l.deliver(q.num, list[:], size) == delivered
	default: // deliver, with fewer frames and fences
		if c, ok := l.claimReceive(); ok {
			s := l.nextSlot()
			if _, sent = gather(s.payload[:], list[:]); sent && uint64(size) <= c.length() {
				stampBeforeUnlock(s, l.label(s, c, q.num, size), &l.peer.slots[(l.tx.sent+slotsAhead)%messageSlots])
				l.count(&l.tx.meter, 1, uint64(size))
			} else {
				sent = false
				l.giveBack(c)
			}
		}
	}
	l.tx.mu.Unlock()
	if !sent {
		return ibv.NotSent
	}
	l.peerCQ.ring()
	return l.delivery()
}

// delivery reads the peer's flag after a stamp was written, as the peer reads the
// stamps after it has written the flag. So one of them sees the other.
func (l *link) delivery() ibv.Delivery {
	if l.peer.ended.Load() != 0 {
		l.end(nil)
		return ibv.Unconfirmed
	}
	return ibv.Published
}

// undoPost undoes the post of a request whose memory faults.
func (q *qp) undoPost() error {
	q.sequence--
	return unix.EFAULT
}

func (q *qp) registered(list []ibv.SGE) bool {
	for i := range list {
		if r, _ := q.link.memory.locate(q.pd, &list[i], &q.link.tx.recentMRs); r == nil {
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

// deliver claims a receive, copies and publishes. The caller holds tx.mu, and
// rings the peer afterwards.
func (l *link) deliver(num uint32, list []ibv.SGE, size int) (result outcome) {
	inArena := size > slotPayload
	if inArena {
		l.peer.copying.Add(1)
	}
	c, ok := l.claimReceive()
	s := l.nextSlot()
	switch {
	case !ok:
		result = noReceive
	case uint64(size) > c.length():
		result = tooLong
	case !inArena:
		result = l.fill(s.payload[:], list)
	default:
		result = noReceive
		if into := l.bufferOf(c); into != nil {
			result = l.fill(into, list)
		}
	}
	if inArena {
		l.peer.copying.Add(^uint32(0))
	}
	if result == delivered {
		l.stamp(s, c, num, size)
	} else if ok {
		l.giveBack(c)
	}
	return result
}

// announceTooLong follows deliver's tooLong. It publishes the message without its
// bytes, which fails the peer's QP.
func (l *link) announceTooLong(num uint32, size int) {
	if c, ok := l.claimReceive(); ok && uint64(size) > c.length() {
		l.stamp(l.nextSlot(), c, num, size)
	} else if ok {
		l.giveBack(c)
	}
}

// fill copies a message to the peer's memory. A fault there ends the link.
func (l *link) fill(into []byte, list []ibv.SGE) outcome {
	switch fault, ok := gather(into, list); {
	case ok:
		return delivered
	case !containsAddress(into, fault):
		return unreadable
	}
	l.end(commitLimit.Reached(unix.ENOMEM))
	return noReceive
}

func (l *link) nextSlot() *slot { return &l.peer.slots[l.tx.sent%messageSlots] }

// stamp publishes the next slot, whose message has used c.
func (l *link) stamp(s *slot, c claim, num uint32, size int) {
	s.stamp.Store(l.label(s, c, num, size))
	l.count(&l.tx.meter, 1, uint64(size))
}

// label fills in all of the next slot but its payload and its stamp, which it returns.
func (l *link) label(s *slot, c claim, num uint32, size int) uint64 {
	s.qp, s.length, s.handle, s.floor = num, uint32(size), uint32(c.handle), uint32(c.floor)
	l.tx.sent++
	raceRelease()
	return l.tx.sent
}
