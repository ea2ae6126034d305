package ibvtest

import (
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

// A recvQueue is a QP's own receive queue, or the inside of an SRQ.
type recvQueue struct {
	pd          *pd
	depth       int
	slots       int // posted, and not yet polled
	buffers     fifo[buffer]
	activeCalls atomic.Int32
	// waiters are the senders that found no buffer, in the order of their turns.
	waiters fifo[waiter]
}

type buffer struct {
	id     uint64
	mem    []byte
	region *mr
}

// A waiter is stale once its QP has moved on to another wait.
type waiter struct {
	qp   *qp
	wait uint64
}

// post takes receives, given how many posts were under way with this one.
func (r *recvQueue) post(requests []ibv.RecvRequest, activeCalls int32) (int, error) {
	dev := r.pd.dev
	if activeCalls > 1 {
		return 0, dev.f.violation("concurrent posts to one receive queue")
	}
	for i := range requests {
		req := &requests[i]
		if r.slots == r.depth {
			return i, dev.f.violation("receive queue full: %d posted and not yet polled", r.depth)
		}
		region, err := r.pd.checkLocal(&req.SGE, ibv.AccessLocalWrite)
		if err != nil {
			return i, err
		}
		region.posted++
		r.slots++
		r.buffers.push(buffer{req.ID, req.Buf, region})
		dev.host.counters.RecvPosts++
	}
	return len(requests), nil
}

// offer lets waiting senders try again.
func (r *recvQueue) offer() {
	if r.waiters.len == 0 {
		return
	}
	if f := r.pd.dev.f; f.delayed {
		f.later(r.serve)
	} else {
		r.serve()
	}
}

// serve gives each waiting sender one buffer in turn.
func (r *recvQueue) serve() {
	for r.buffers.len > 0 && r.waiters.len > 0 {
		if w := r.waiters.pop(); w.wait == w.qp.wait {
			w.qp.takeTurn()
		}
	}
}

func (r *recvQueue) discard() {
	for r.buffers.len > 0 {
		r.buffers.pop().region.posted--
	}
}

type srq struct {
	recvQueue
	onEvent      func(ibv.Event)
	limit        int
	ring         ring
	qps          int
	dead, closed bool
}

func (p *pd) CreateSRQ(cfg ibv.SRQConfig) (ibv.SRQ, error) {
	d := p.dev
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if err := d.enter("CreateSRQ", p.closed); err != nil {
		return nil, err
	}
	if d.f.cfg.NoSRQ {
		return nil, fmt.Errorf("ibvtest: CreateSRQ: %w", errors.ErrUnsupported)
	}
	if cfg.Depth < 1 || cfg.Depth > d.f.cfg.maxSRQDepth() {
		return nil, invalid("SRQ of depth %d", cfg.Depth)
	}
	ring, err := d.pinRing(d.f.cfg.srqRing(cfg.Depth))
	if err != nil {
		return nil, err
	}
	s := &srq{recvQueue: recvQueue{pd: p, depth: cfg.Depth}, onEvent: cfg.OnEvent, ring: ring}
	p.users++
	d.srqs = append(d.srqs, s)
	d.f.opened(census.SRQ)
	return s, nil
}

func (s *srq) enter(name string) error {
	if err := s.pd.dev.enter(name, s.closed); err != nil {
		return err
	}
	if s.dead {
		return fmt.Errorf("ibvtest: %s on an SRQ in error: %w", name, syscall.EIO)
	}
	return nil
}

func (s *srq) PostRecv(requests []ibv.RecvRequest) (int, error) {
	f := s.pd.dev.f
	activeCalls := s.activeCalls.Add(1)
	defer s.activeCalls.Add(-1)
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := s.enter("SRQ.PostRecv"); err != nil {
		return 0, err
	}
	n, err := s.post(requests, activeCalls)
	s.offer()
	return n, err
}

func (s *srq) ArmLimit(limit int) error {
	f := s.pd.dev.f
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := s.enter("SRQ.ArmLimit"); err != nil {
		return err
	}
	if limit < 0 || limit > s.depth {
		return invalid("limit %d on an SRQ of depth %d", limit, s.depth)
	}
	s.limit = limit
	return nil
}

// checkLimit runs when a buffer is taken, the only time that adapters look.
func (s *srq) checkLimit() {
	if s.buffers.len < s.limit {
		s.limit = 0
		s.pd.dev.raise(s.onEvent, &s.closed, ibv.EventSRQLimit)
	}
}

func (s *srq) fault() {
	if s.dead {
		return
	}
	s.dead = true
	s.pd.dev.raise(s.onEvent, &s.closed, ibv.EventSRQError)
	for q := range s.pd.dev.eachQP {
		if q.srq == s {
			q.fault()
		}
	}
}

func (s *srq) Close() error {
	d := s.pd.dev
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if s.closed {
		return nil
	}
	if s.qps > 0 {
		return d.f.violation("SRQ closed before %d of its QPs", s.qps)
	}
	s.closed = true
	s.discard()
	s.pd.users--
	d.srqs = without(d.srqs, s)
	d.unpinRing(s.ring)
	d.f.closed(census.SRQ)
	return d.host.call("SRQ.Close")
}
