package shm

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

// The wait for a peer that is in the middle of a copy is counted in pauses, so
// that a stop of this process costs only one.
const withdrawPause, withdrawPauses = 500 * time.Microsecond, 2000

// receiver is the incoming half of a link.
type receiver struct {
	// head is the next slot to read. It is written under mu.
	head atomic.Uint64
	// broken says that the peer's slots are no longer to be read.
	broken atomic.Bool

	mu sync.Mutex
	// posted and floor are the private copies of the header's.
	posted, floor uint64
	// crossing is the stamp of the one slot that may name a withdrawn receive.
	crossing  uint64
	srq       *srq
	qps       map[uint32]*qp
	recentQP  *qp
	recentMRs recentMRs
	// receives is indexed by handle. handles[outstanding:] are those not in use.
	receives    [recvSlots]receive
	handles     [recvSlots]uint16
	outstanding int
	// moves is empty between polls.
	moves []move
	meter meter
}

type receive struct {
	id uint64
	// descriptor is zero unless the receive is outstanding.
	descriptor
}

type srq struct {
	pd          *pd
	depth       int
	discardable bool
	qps         atomic.Int64
}

func (p *pd) CreateSRQ(cfg ibv.SRQConfig) (ibv.SRQ, error) {
	if cfg.Depth < 1 || cfg.Depth > recvSlots {
		return nil, invalid("an SRQ's depth is from 1 to %d, not %d", recvSlots, cfg.Depth)
	}
	if cfg.Lead < 0 || cfg.Lead > maxArenaSize {
		return nil, invalid("an SRQ's Lead cannot be %d", cfg.Lead)
	}
	rx := &p.link.rx
	rx.mu.Lock()
	defer rx.mu.Unlock()
	if rx.srq != nil {
		return nil, exhausted("the device has its one SRQ")
	}
	rx.srq = &srq{pd: p, depth: cfg.Depth, discardable: cfg.Discardable}
	var discardable uint32
	if cfg.Discardable {
		discardable = 1
	}
	p.link.own.discardable.Store(discardable)
	p.link.own.lead.Store(uint32(cfg.Lead))
	for i := range rx.handles {
		rx.handles[i] = uint16(i)
	}
	p.children.Add(1)
	census.Opened(census.SRQ)
	return rx.srq, nil
}

func (s *srq) PostRecv(requests []ibv.RecvRequest) (n int, err error) {
	l := s.pd.link
	rx := &l.rx
	rx.mu.Lock()
	for ; n < len(requests); n++ {
		r := &requests[n]
		if rx.outstanding >= s.depth {
			err = exhausted("the SRQ is full at %d receives", s.depth)
			break
		}
		region, offset := l.memory.locate(s.pd, &r.SGE, &rx.recentMRs)
		if region == nil || !region.shared() {
			err = invalid("a receive buffer is not in a region with key %d and AccessLocalWrite", r.Key)
			break
		}
		handle := rx.handles[rx.outstanding]
		rx.outstanding++
		rx.receives[handle] = receive{r.ID, describe(uint32(region.pages.start+offset), uint32(len(r.Buf)))}
		l.offerReceive(handle)
	}
	l.own.posted.Store(rx.posted)
	rx.mu.Unlock()
	l.wakeStarvedPeer()
	return n, err
}

func (l *link) offerReceive(handle uint16) {
	i := l.rx.posted % recvSlots
	l.own.handles[i], l.own.descriptors[i] = handle, uint64(l.rx.receives[handle].descriptor)
	l.rx.posted++
}

// wakeStarvedPeer tells a peer with queued sends that there are new receives.
func (l *link) wakeStarvedPeer() {
	if l.own.starved.Load() != 0 && l.own.starved.Swap(0) != 0 {
		l.peerControl.ring()
	}
}

func (s *srq) ArmLimit(int) error { return errors.ErrUnsupported }

// Close withdraws the receives that are left.
func (s *srq) Close() error {
	if n := s.qps.Load(); n != 0 {
		return fmt.Errorf("shm: the SRQ still has %d QPs: %w", n, unix.EBUSY)
	}
	l := s.pd.link
	rx := &l.rx
	rx.mu.Lock()
	if rx.srq != s {
		rx.mu.Unlock()
		return nil
	}
	rx.srq, rx.floor, rx.outstanding = nil, rx.posted, 0
	clear(rx.receives[:])
	l.own.floor.Store(rx.floor)
	// The peer reads floor before each stamp, so it has at most one more to store.
	head := l.published()
	rx.head.Store(head)
	rx.crossing = head + 1
	rx.mu.Unlock()

	// The peer counts a copy before it reads floor, so no other can start.
	for pauses := 0; l.own.copying.Load() != 0 && !l.ended(); pauses++ {
		if pauses == withdrawPauses {
			l.end(errors.New("shm peer stalled while writing to a withdrawn receive"))
		}
		sleepThread(l.provider.withdrawPause)
	}
	s.pd.children.Add(-1)
	census.Closed(census.SRQ)
	return nil
}

// arrived says whether the slot at head is worth taking the lock for.
func (l *link) arrived() bool {
	head := l.rx.head.Load()
	return l.own.slots[head%messageSlots].stamp.Load() > head && !l.rx.broken.Load()
}

// published is the index of the first slot that the peer has not stamped. The
// caller holds rx.mu.
func (l *link) published() uint64 {
	head := l.rx.head.Load()
	i := head
	for i-head < messageSlots && l.own.slots[i%messageSlots].stamp.Load() == i+1 {
		i++
	}
	return i
}

func (rx *receiver) retire(handle uint16) {
	rx.receives[handle%recvSlots].descriptor = 0
	rx.outstanding--
	rx.handles[rx.outstanding] = handle
}

// takeReceives turns the peer's slots into completions.
func (l *link) takeReceives(into []ibv.Completion) int {
	rx := &l.rx
	var overrun []*qp
	rx.mu.Lock()
	// Receives that are offered again below are not the peer's until the end.
	head, posted, n := rx.head.Load(), rx.posted, 0
	var bytes, handedBack uint64
	for unused := rx.outstanding; n < len(into); head++ {
		s := &l.own.slots[head%messageSlots]
		stamp := s.stamp.Load()
		if stamp <= head {
			break
		}
		num, length := atomic.LoadUint32(&s.qp), atomic.LoadUint32(&s.length)
		handle, withdrawn := atomic.LoadUint32(&s.handle), atomic.LoadUint32(&s.floor) != uint32(rx.floor)
		if withdrawn && stamp == head+1 && stamp == rx.crossing {
			continue
		}
		r := &rx.receives[handle%recvSlots]
		if unused--; stamp != head+1 || length > maxArenaSize || withdrawn || unused < 0 || handle >= recvSlots || r.descriptor == 0 {
			rx.broken.Store(true)
			l.end(violation("message %d has stamp %d, length %d and receive %d, with %d outstanding", head, stamp, length, handle, rx.outstanding))
			break
		}
		bytes += uint64(length)
		q := rx.recentQP
		if q == nil || q.num != num {
			q = rx.qps[num]
			rx.recentQP = q
		}
		if q == nil && num == noQP && rx.srq.discardable {
			into[n] = ibv.Completion{ID: r.id, Op: ibv.OpRecv, Status: ibv.StatusFlushed}
			n++
			handedBack++
			rx.retire(uint16(handle))
			continue
		}
		if q == nil || head >= q.cutoff {
			l.offerReceive(uint16(handle))
			continue
		}
		c := &into[n]
		n++
		*c = ibv.Completion{}
		c.ID, c.QP, c.Len, c.Op = r.id, num, length, ibv.OpRecv
		if uint64(length) > r.length() {
			c.Len, c.Status, q.cutoff = 0, ibv.StatusLocalLength, head
			overrun = append(overrun, q)
		} else if length <= slotPayload {
			rx.moves = append(rx.moves, move{from: s.payload[:length], to: int(r.offset()), completion: n - 1})
		}
		rx.retire(uint16(handle))
	}
	if moved := moveAll(&l.own, rx.moves); moved < len(rx.moves) {
		n = rx.moves[moved].completion
		rx.broken.Store(true)
		l.end(commitLimit.Reached(unix.ENOMEM))
	}
	rx.moves = rx.moves[:0]
	raceAcquire()
	l.count(&rx.meter, head-rx.head.Swap(head)-handedBack, bytes)
	reoffered := rx.posted != posted
	if reoffered {
		l.own.posted.Store(rx.posted)
	}
	rx.mu.Unlock()

	if reoffered {
		l.wakeStarvedPeer()
	}
	for _, q := range overrun {
		_ = q.Flush()
	}
	return n
}
