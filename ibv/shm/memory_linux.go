package shm

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

// memory is a link's registered regions and the free parts of its arena.
type memory struct {
	mu      sync.Mutex
	regions map[uint32]*mr
	lastKey uint32
	// free is sorted, and no two spans touch.
	free []span
	// onLoan is closed, and not yet free: see releasePages.
	onLoan []span
}

// A span includes start and not end.
type span struct{ start, end int }

func (m *memory) reserve(size int) (span, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, s := range m.free {
		if s.end-s.start < size {
			continue
		}
		if m.free[i].start += size; m.free[i].start == s.end {
			m.free = slices.Delete(m.free, i, i+1)
		}
		return span{s.start, s.start + size}, true
	}
	return span{}, false
}

func (m *memory) unreserve(s span) {
	m.mu.Lock()
	defer m.mu.Unlock()
	from, _ := slices.BinarySearchFunc(m.free, s.start, func(f span, start int) int { return f.start - start })
	to := from
	if to < len(m.free) && m.free[to].start == s.end {
		s.end = m.free[to].end
		to++
	}
	if from > 0 && m.free[from-1].end == s.start {
		from--
		s.start = m.free[from].start
	}
	m.free = slices.Replace(m.free, from, to, s)
}

func (m *memory) isFree(s span) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.ContainsFunc(m.free, func(f span) bool { return f.start <= s.start && s.end <= f.end })
}

func (m *memory) register(r *mr) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.lastKey++; m.lastKey == 0 || m.regions[m.lastKey] != nil; {
		m.lastKey++
	}
	r.key = m.lastKey
	m.regions[r.key] = r
}

// recentMRs spare their owner the lock and the map. A key's low bits are its place.
type recentMRs [128]*mr

// locate finds the region of domain that holds sge, or nil, and the offset in it.
func (m *memory) locate(domain *pd, sge *ibv.SGE, cache *recentMRs) (r *mr, offset int) {
	recent := &cache[sge.Key%uint32(len(cache))]
	r = *recent
	if r == nil || r.key != sge.Key || r.deregistered.Load() {
		m.mu.Lock()
		r = m.regions[sge.Key]
		m.mu.Unlock()
		*recent = r
	}
	if r == nil || r.pd != domain || len(sge.Buf) == 0 || len(sge.Buf) > len(r.bytes) {
		return nil, 0
	}
	distance := address(sge.Buf) - address(r.bytes)
	if distance > uintptr(len(r.bytes)-len(sge.Buf)) {
		return nil, 0
	}
	return r, int(distance)
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

type pd struct {
	link *link
	// children counts the QPs, SRQs and registered MRs.
	children atomic.Int64
	closed   atomic.Bool
}

func (l *link) AllocPD() (ibv.PD, error) {
	l.retainResources()
	census.Opened(census.PD)
	return &pd{link: l}, nil
}

func (p *pd) Close() error {
	if n := p.children.Load(); n != 0 {
		return fmt.Errorf("shm: the PD still has %d objects: %w", n, unix.EBUSY)
	}
	if !p.closed.Swap(true) {
		census.Closed(census.PD)
		p.link.releaseResources()
	}
	return nil
}

type mr struct {
	pd    *pd
	bytes []byte
	key   uint32
	// pages is the region's place in the arena, or empty if it is private.
	pages                span
	deregistered, closed atomic.Bool
	// borrowed says that the bytes are the program's.
	borrowed bool
}

// AllocMR takes memory that can receive from the arena, where the peer can see
// it, and other memory from a private mapping.
func (p *pd) AllocMR(size int, access ibv.Access) (ibv.MR, error) {
	l, r := p.link, &mr{pd: p}
	switch {
	case size <= 0:
		return nil, invalid("a memory region cannot have %d bytes", size)
	case access&ibv.AccessLocalWrite != 0:
		l.releasePages()
		ok := false
		if size <= l.own.size {
			r.pages, ok = l.memory.reserve(roundUp(size, os.Getpagesize()))
		}
		if ok && r.pages.end > len(l.own.arena) && !l.widen() {
			l.memory.unreserve(r.pages)
			ok = false
		}
		if !ok {
			return nil, receiveMemory(len(l.own.arena)).Reached(unix.ENOMEM)
		}
		if err := l.preparePages(r.pages); err != nil {
			l.releasePages(r.pages)
			return nil, err
		}
		r.bytes = l.own.upTo(r.pages.end)[r.pages.start:][:size:size]
		l.retainResources()
	case access&(ibv.AccessRemoteWrite|ibv.AccessRemoteAtomic) != 0:
		return nil, invalid("remote writes need AccessLocalWrite")
	default:
		var err error
		if r.bytes, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
			return nil, mappingError("mmap", size, err)
		}
	}
	l.memory.register(r)
	p.children.Add(1)
	census.Opened(census.MR)
	return r, nil
}

func (r *mr) shared() bool { return r.pages.end != 0 }

// preparePages makes reserved pages of the arena zero and safe to touch.
func (l *link) preparePages(s span) error {
	l.memory.mu.Lock()
	err := l.own.open(s.end)
	l.memory.mu.Unlock()
	if err != nil {
		return err
	}
	// The peer may have written to free pages.
	pages := l.own.upTo(s.end)[s.start:s.end]
	if !discard(pages) || l.committed() {
		if err := l.provider.commit(pages); err != nil {
			return err
		}
		clear(pages)
	}
	l.followMlockall(pages)
	return nil
}

// followMlockall serves a program that wants nothing that it receives swapped out. It
// commits no page.
func (l *link) followMlockall(pages []byte) {
	if l.own.locked() {
		const onFault = 1 // MLOCK_ONFAULT
		_, _, _ = unix.Syscall(unix.SYS_MLOCK2, address(pages), uintptr(len(pages)), onFault)
	}
}

// discard zeroes pages by giving them back, which a committed link cannot do.
func discard(pages []byte) bool {
	if len(pages) == 0 {
		return true
	}
	_ = unix.Munlock(pages)
	return unix.Madvise(pages, unix.MADV_REMOVE) == nil
}

// Discard leaves the pages of a committed link.
func (r *mr) Discard(offset, length int) {
	l := r.pd.link
	if r.shared() && !l.committed() && !r.closed.Load() && offset >= 0 && length >= 0 && offset <= len(r.bytes)-length {
		if pages := wholePages(r.bytes, span{offset, offset + length}); len(pages) > 0 {
			discard(pages)
			l.followMlockall(pages)
			l.stir()
		}
	}
}

func (r *mr) Bytes() []byte    { return r.bytes }
func (r *mr) LocalKey() uint32 { return r.key }

// Remote is zero: the device has no one-sided operations.
func (r *mr) Remote() ibv.RemoteAddr { return ibv.RemoteAddr{} }

func (r *mr) Deregister() error {
	if !r.deregistered.Swap(true) {
		m := &r.pd.link.memory
		m.mu.Lock()
		delete(m.regions, r.key)
		m.mu.Unlock()
		r.pd.children.Add(-1)
	}
	return nil
}

func (r *mr) Close() error {
	if r.closed.Swap(true) {
		return nil
	}
	_ = r.Deregister()
	census.Closed(census.MR)
	if r.borrowed {
		return nil
	}
	if !r.shared() {
		return systemError("munmap", unix.Munmap(r.bytes))
	}
	r.pd.link.releasePages(r.pages)
	r.pd.link.stir()
	r.pd.link.releaseResources()
	return nil
}
