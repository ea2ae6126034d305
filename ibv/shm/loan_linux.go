package shm

import (
	"os"
	"slices"

	"github.com/rsock-go/rnet/ibv"
)

// receivesPerLoan is how many receives must be left for each one that is lent.
const receivesPerLoan = 3

// A loan is a claim that the program holds, for any time. Its entry in the peer's
// header keeps the peer from freeing the memory, and its reference to the link's
// resources keeps that mapped.
type loan struct {
	claim
	// qp is nil while the loan is not out.
	qp     *qp
	bytes  []byte
	index  int
	posted bool
}

func (q *qp) Claim(size int) ibv.Claim {
	l, tx := q.link, &q.link.tx
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if q.state != qpReady || tx.turn != nil || size <= 0 || !l.canLend() {
		return nil
	}
	l.preferRecent()
	c, ok := l.claimReceive()
	if !ok {
		return nil
	}
	i := 0
	for tx.loans[i].qp != nil {
		i++
	}
	// The peer raises floor before it reads this, so one of the two sees the other.
	l.peer.lent[i].Store(uint64(c.descriptor))
	bytes := l.bufferOf(c)
	if len(bytes) < size || l.withdrawn(c) || !l.safeToTouch(c) {
		l.peer.lent[i].Store(0)
		l.giveBack(c)
		return nil
	}
	l.retainResources()
	tx.lent++
	tx.loans[i] = loan{claim: c, qp: q, bytes: bytes[:size:size], index: i}
	return &tx.loans[i]
}

func (q *qp) SameUser() bool { return q.link.socket.sameUser }

// canLend says whether another loan leaves enough receives for other sends.
func (l *link) canLend() bool {
	tx := &l.tx
	wanted := uint64(1 + receivesPerLoan*(tx.lent+1))
	enough := func() bool { return tx.posted+uint64(len(tx.spare)) >= tx.next+wanted }
	return tx.lent < loanSlots && (enough() || l.findReceive() && enough())
}

// safeToTouch does not take the peer's word that it has committed the pages of c,
// since nothing guards the program against a fault.
func (l *link) safeToTouch(c claim) bool {
	return !l.committed() || l.provider.commit(l.peer.upTo(int(c.end()))[int(c.offset())&-os.Getpagesize():c.end()]) == nil
}

func (n *loan) Bytes() []byte { return n.bytes }

// TrySend holds tx.mu until it has the outcome. If that is Unconfirmed the link
// has ended, so no other send can claim the buffer again.
func (n *loan) TrySend(length int) (result ibv.Delivery) {
	l := n.qp.link
	l.tx.mu.Lock()
	if !n.posted && uint(length) <= uint(len(n.bytes)) && n.qp.publishFilled(n.claim, length) {
		n.posted, result = true, l.delivery()
	}
	l.tx.mu.Unlock()
	if result != ibv.NotSent {
		l.peerCQ.ring()
	}
	return result
}

func (n *loan) Release() {
	l := n.qp.link
	l.tx.mu.Lock()
	l.peer.lent[n.index].Store(0)
	resume := !n.posted && l.tx.turn != nil
	if !n.posted {
		l.giveBack(n.claim)
		l.stir() // no message tells of the pages that it has touched
	}
	l.tx.lent--
	*n = loan{}
	l.tx.mu.Unlock()
	if resume {
		l.resumeSends()
	}
	l.releaseResources()
}

// lentByPeer says whether the peer's program holds some of s.
func (l *link) lentByPeer(s span) bool {
	for i := range l.own.lent {
		if d := descriptor(l.own.lent[i].Load()); d.offset() < uint64(s.end) && d.end() > uint64(s.start) {
			return true
		}
	}
	return false
}

// releasePages frees spans of the arena, and any that were put off before. It puts
// off those that hold a loan, even after the link has ended: the peer's program
// may yet send those bytes some other way.
func (l *link) releasePages(spans ...span) {
	m := &l.memory
	m.mu.Lock()
	spans, m.onLoan = slices.Concat(m.onLoan, spans), nil
	m.mu.Unlock()
	for _, s := range spans {
		if l.lentByPeer(s) {
			m.mu.Lock()
			m.onLoan = append(m.onLoan, s)
			m.mu.Unlock()
		} else {
			discard(l.own.upTo(s.end)[s.start:s.end])
			m.unreserve(s)
		}
	}
}
