package shm

import (
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// An arena may be longer than the part that both ends map from the start. Its owner uses
// the rest only once both have a wide mapping, of all of it. So a link grows while there
// is address space, and never fails for want of more.

// fewConnections is the most that a link serves from the first part alone.
const fewConnections = 2

// widths is this end's place in the two exchanges about wide mappings.
type widths struct {
	// mu is held to map or unmap them. It comes before the link's other locks.
	mu sync.Mutex
	// asked is the private copy of the own header's, and followed the peer's when last read.
	asked    uint32
	followed atomic.Uint32
	// resting is set from a trim until traffic returns. It keeps the owner from asking
	// for what the peer would only hand back.
	resting atomic.Bool
}

// spareSpan leaves out a page, so that no region lies in both parts of an arena.
func (p *Provider) spareSpan() span {
	return span{p.arenaSize + os.Getpagesize(), p.arenaSize + p.spareSize}
}

// upTo returns the mapping that reaches end, or nil.
func (r *region) upTo(end int) []byte {
	if end <= len(r.arena) {
		return r.arena
	}
	if wide := r.wide.Load(); wide != nil && end <= len(*wide) {
		return *wide
	}
	return nil
}

// mapWide needs no descriptor: to remap no bytes is to map the file again.
func (r *region) mapWide() bool {
	if r.wide.Load() != nil {
		return true
	}
	if !ration.AddressSpace.Take(int64(r.size)) {
		return false
	}
	_ = unix.Munlock(r.arena[:os.Getpagesize()]) // or all of it would be locked
	start, err := unix.MremapPtr(unsafe.Pointer(&r.arena[0]), 0, nil, uintptr(r.size), unix.MREMAP_MAYMOVE)
	if err != nil {
		ration.AddressSpace.Give(int64(r.size))
		return false
	}
	r.wide.Store(new(unsafe.Slice((*byte)(start), r.size)))
	return true
}

func (r *region) unmapWide() {
	if wide := r.wide.Swap(nil); wide != nil {
		_ = unix.MunmapPtr(unsafe.Pointer(&(*wide)[0]), uintptr(r.size))
		ration.AddressSpace.Give(int64(r.size))
	}
}

// widen says whether all of the own arena may be used, and asks the peer if not. The
// caller has already reserved its span, which keeps narrow from undoing this.
func (l *link) widen() bool {
	l.mu.Lock()
	few := len(l.endpoints) <= fewConnections
	l.mu.Unlock()
	if few || l.widths.resting.Load() || !l.affordsWide(&l.own) {
		return false
	}
	l.widths.mu.Lock()
	defer l.widths.mu.Unlock()
	if l.own.wide.Load() == nil {
		if !l.own.mapWide() {
			return false
		}
		l.announceWidth()
	}
	return l.own.wideAgreed.Load() == l.widths.asked
}

// affordsWide says whether the share of memory has room for all of r, in both directions.
// A busy link past the share is trimmed again and again, which makes it slower than TCP.
func (l *link) affordsWide(r *region) bool {
	return ration.Memory.Used()-l.Memory()+2*int64(r.size) <= ration.Memory.Share()
}

// narrow gives up the wide mappings that nothing needs.
func (l *link) narrow() {
	l.followWidth()
	l.widths.mu.Lock()
	defer l.widths.mu.Unlock()
	if l.own.wide.Load() != nil && l.memory.isFree(l.provider.spareSpan()) {
		l.own.unmapWide()
		l.announceWidth()
	}
}

func (l *link) announceWidth() {
	l.widths.asked++
	l.own.wideAsked.Store(l.widths.asked)
	l.peerControl.ring()
	l.stir()
}

func (l *link) widthDue() bool { return l.peer.wideAsked.Load() != l.widths.followed.Load() }

// followWidth maps the peer's arena as the peer has asked, if it can.
func (l *link) followWidth() {
	l.widths.mu.Lock()
	defer l.widths.mu.Unlock()
	asked := l.peer.wideAsked.Load()
	l.widths.followed.Store(asked)
	if asked%2 == 1 {
		if l.affordsWide(&l.peer) && l.peer.mapWide() {
			l.peer.wideAgreed.Store(asked)
		}
		return
	}
	l.tx.mu.Lock()
	defer l.tx.mu.Unlock()
	if l.tx.lent == 0 && l.tx.unlocked == 0 {
		l.peer.unmapWide()
	}
}

// handBack returns the peer's unused receives that keep its arena wide. A posted receive
// can leave only by a slot, and these name no QP.
func (l *link) handBack() {
	tx := &l.tx
	tx.mu.Lock()
	before := tx.sent
	if l.peer.wide.Load() != nil && tx.turn == nil && l.peer.discardable.Load() != 0 {
		l.takePosted()
		tx.spare = slices.DeleteFunc(tx.spare, func(c claim) bool {
			unwanted := c.end() > uint64(len(l.peer.arena)) && !l.ended() && !l.withdrawn(c)
			if unwanted {
				s := l.nextSlot()
				s.stamp.Store(l.label(s, c, noQP, 0))
			}
			return unwanted
		})
	}
	sent := tx.sent != before
	tx.mu.Unlock()
	if sent {
		l.peerCQ.ring()
	}
}
