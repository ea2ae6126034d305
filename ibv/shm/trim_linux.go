package shm

import (
	"cmp"
	"os"
	"slices"
	"unsafe"
)

// Each end gives back pages of the other's region. Only the end that writes a slot, or
// claims a receive, can know that nothing is about to be put there.

// trim gives back the pages of the peer's region that hold nothing.
func (l *link) trim() {
	if l.committed() {
		return
	}
	l.mu.Lock()
	l.peer.trimRing(unsafe.Offsetof(header{}.control), controlSlots, l.peer.controlTaken.Load(), l.control.sent)
	l.mu.Unlock()

	tx := &l.tx
	tx.mu.Lock()
	defer tx.mu.Unlock()
	taken := l.peer.slotsTaken.Load()
	l.peer.trimRing(unsafe.Offsetof(header{}.slots), messageSlots, taken, tx.sent)
	l.peer.copying.Add(1) // the peer must not reuse a receive's memory meanwhile
	for _, s := range l.unusedReceives() {
		if l.peer.open(s.end) == nil {
			discard(wholePages(l.peer.upTo(s.end), s))
		}
	}
	l.peer.copying.Add(^uint32(0))
	l.peer.trimmed.Store(taken + tx.posted)
}

// awaitsTrim says whether more is free than the peer's last trim saw.
func (l *link) awaitsTrim() bool {
	return !l.committed() && l.own.trimmed.Load() != l.own.slotsTaken.Load()+l.own.posted.Load()
}

// trimRing keeps the slots from taken to sent, of the ring of n at offset.
func (r *region) trimRing(offset uintptr, n, taken, sent uint64) {
	if taken > sent || sent-taken >= n {
		return
	}
	at := func(i uint64) int { return int(offset + uintptr(i)*unsafe.Sizeof(slot{})) }
	switch from, to := sent%n, taken%n; {
	case from == to:
		discard(wholePages(r.headerPages, span{at(0), at(n)}))
	case from < to:
		discard(wholePages(r.headerPages, span{at(from), at(to)}))
	default:
		discard(wholePages(r.headerPages, span{at(0), at(to)}))
		discard(wholePages(r.headerPages, span{at(from), at(n)}))
	}
}

// unusedReceives returns the memory of those that are posted and not in use, if the
// peer allows it to be cleared. It needs tx.mu.
func (l *link) unusedReceives() (spans []span) {
	tx := &l.tx
	l.findReceive()
	claims := slices.Clone(tx.spare)
	for i := tx.next; i < tx.posted && !l.ended(); i++ {
		claims = append(claims, l.receiveAt(i))
	}
	// These are read before floor, which shows whether they are of the same SRQ.
	allowed, lead := l.peer.discardable.Load() != 0, uint64(l.peer.lead.Load())
	slices.SortFunc(claims, func(a, b claim) int { return cmp.Compare(a.offset(), b.offset()) })
	for _, c := range claims {
		if !allowed || l.withdrawn(c) || !l.reaches(c) {
			continue
		}
		s := span{int(c.offset() - min(lead, c.offset())), int(c.end())}
		if last := len(spans) - 1; last >= 0 && spans[last].end == s.start {
			spans[last].end = s.end
		} else {
			spans = append(spans, s)
		}
	}
	return spans
}

// wholePages returns those that lie within s, of memory that starts on a page.
func wholePages(memory []byte, s span) []byte {
	page := os.Getpagesize()
	start := roundUp(s.start, page)
	if end := s.end / page * page; start < end {
		return memory[start:end]
	}
	return nil
}
