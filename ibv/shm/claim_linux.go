package shm

import "sync/atomic"

// recentReceives is how many buffers the loans of a link go round, when the peer
// keeps up. With fewer, the next would still be in the cache of the reader's core.
const recentReceives = 64

// A claim is one of the peer's receives that this end has taken. Claims are used
// in any order. The functions of this file need tx.mu.
type claim struct {
	descriptor
	// floor is the peer's when it posted the receive.
	floor  uint64
	handle uint16
}

// claimReceive takes a receive, if there is one and the link has not ended.
func (l *link) claimReceive() (c claim, ok bool) {
	tx := &l.tx
	for !l.ended() {
		switch last := len(tx.spare) - 1; {
		case last >= 0:
			c, tx.spare = tx.spare[last], tx.spare[:last]
		case tx.next < tx.posted || l.findReceive():
			c = l.nextReceive()
		default:
			return c, false
		}
		switch {
		case l.withdrawn(c):
			l.findReceive()
		case c.end() > uint64(len(l.peer.arena)) && !l.reaches(c):
			l.end(violation("a receive has offset %d and length %d", c.offset(), c.length()))
		default:
			return c, true
		}
	}
	return c, false
}

// nextReceive takes one from the ring, which has it.
func (l *link) nextReceive() claim {
	l.tx.next++
	return l.receiveAt(l.tx.next - 1)
}

func (l *link) receiveAt(index uint64) claim {
	i := index % recvSlots
	return claim{descriptor(atomic.LoadUint64(&l.peer.descriptors[i])), l.tx.floor, l.peer.handles[i]}
}

// takePosted moves the ring's receives to spare.
func (l *link) takePosted() {
	tx := &l.tx
	for l.findReceive(); tx.next < tx.posted && len(tx.spare) < recvSlots; {
		tx.spare = append(tx.spare, l.nextReceive())
	}
}

// preferRecent has the next claim take a receive that was posted lately. A deep
// queue that is used in order goes round more memory than a cache holds.
func (l *link) preferRecent() {
	tx := &l.tx
	l.takePosted()
	if recent := tx.spare[max(len(tx.spare)-recentReceives, 0):]; len(recent) > 1 {
		oldest := recent[0]
		recent[copy(recent, recent[1:])] = oldest
	}
}

// reaches says whether c lies in what is mapped.
func (l *link) reaches(c claim) bool {
	return c.end() <= maxArenaSize && l.peer.upTo(int(c.end())) != nil
}

// withdrawn says whether the peer has closed the SRQ that c came from.
func (l *link) withdrawn(c claim) bool { return c.floor != l.peer.floor.Load() }

// giveBack keeps an unused claim for the next message. Sends that have begun to
// wait meanwhile are left to the caller.
func (l *link) giveBack(c claim) {
	l.tx.spare = append(l.tx.spare, c)
	l.tx.hasWaitingSends.Store(false)
}

// bufferOf returns the memory of c, or ends the link and returns nil.
func (l *link) bufferOf(c claim) []byte {
	if err := l.peer.open(int(c.end())); err != nil {
		l.end(err)
		return nil
	}
	return l.peer.upTo(int(c.end()))[c.offset():c.end():c.end()]
}

// findReceive reads the peer's indices again, and says whether its ring has a receive.
func (l *link) findReceive() bool {
	tx := &l.tx
	// Read in this order, floor is never too old for posted.
	posted := l.peer.posted.Load()
	floor := l.peer.floor.Load()
	next := max(tx.next, floor)
	if posted < tx.posted || posted > next && posted-next > recvSlots || next > 1<<62 {
		l.end(violation("its count of receives went from %d to %d, with %d used", tx.posted, posted, next))
		return false
	}
	tx.next, tx.posted, tx.floor = next, posted, floor
	return next < posted
}
