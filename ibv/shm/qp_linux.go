package shm

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

const noCutoff = math.MaxUint64

type qpState uint8

const (
	qpUnconnected qpState = iota
	qpReady
	// qpHeld has lost its peer, but the program has not yet heard: sends wait.
	qpHeld
	// qpOrphaned has lost its peer: the next send fails.
	qpOrphaned
	qpFailed
	qpClosed
)

// A qp owns no descriptor, goroutine or shared memory. Its number, the same at
// both ends, labels its messages.
type qp struct {
	link   *link
	pd     *pd
	cq     *cq
	srq    *srq
	num    uint32
	depth  uint32
	maxSGE int

	// retired is the sequence number of the last completion polled.
	retired atomic.Uint32
	// unpublished counts the sends that wait, and one more once the QP has failed.
	// cutShort says that it failed while the peer may have gone on publishing.
	unpublished atomic.Int32
	cutShort    atomic.Bool

	// Guarded by link.tx.mu.
	state      qpState
	sequence   uint32
	rnrTimeout time.Duration
	waiting    waitingSends

	// cutoff is the first slot that the QP may not take. Guarded by link.rx.mu.
	cutoff uint64
}

func (e *endpoint) CreateQP(domain ibv.PD, cfg ibv.QPConfig) (ibv.QP, error) {
	l := e.link
	p, _ := domain.(*pd)
	c, _ := cfg.CQ.(*cq)
	s, _ := cfg.SRQ.(*srq)
	if p == nil || c == nil || s == nil || p.link != l || c.link != l || s.pd.link != l {
		return nil, invalid("a QP needs a PD, a CQ and an SRQ of its endpoint's device")
	}
	if err := check.SendQueue(cfg, l.Attr()); err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if e.qp != nil {
		return nil, invalid("the endpoint has its one QP")
	}
	e.qp = &qp{
		link: l, pd: p, cq: c, srq: s,
		num: e.id, depth: uint32(cfg.SendDepth), maxSGE: max(cfg.MaxSGE, 1), cutoff: noCutoff,
	}
	e.qp.count(1)
	census.Opened(census.QP)
	return e.qp, nil
}

func (q *qp) count(delta int64) {
	q.pd.children.Add(delta)
	q.cq.qps.Add(delta)
	q.srq.qps.Add(delta)
}

func (q *qp) Num() uint32    { return q.num }
func (q *qp) MaxInline() int { return maxInline }

func (q *qp) PostRecv([]ibv.RecvRequest) (int, error) {
	return 0, invalid("a QP with an SRQ has no receive queue")
}

func (q *qp) Query() (ibv.QPAttr, error) {
	q.link.tx.mu.Lock()
	defer q.link.tx.mu.Unlock()
	switch {
	case q.state == qpUnconnected:
		return ibv.QPAttr{State: ibv.StateInit}, nil
	case q.state >= qpFailed:
		return ibv.QPAttr{State: ibv.StateError, PeerQP: q.num}, nil
	}
	return ibv.QPAttr{State: ibv.StateReadyToSend, PeerQP: q.num}, nil
}

func (q *qp) Published() bool {
	return q.link.delivery() == ibv.Published && q.unpublished.Load() == 0
}

func (q *qp) Intact() bool {
	return !q.cutShort.Load() && !q.link.rx.broken.Load() && !q.cq.overrun.Load()
}

func (q *qp) startReceiving() {
	rx := &q.link.rx
	rx.mu.Lock()
	defer rx.mu.Unlock()
	if q.cutoff == noCutoff {
		rx.qps[q.num] = q
	}
}

func (q *qp) startSending(rnrTimeout time.Duration) {
	q.link.tx.mu.Lock()
	defer q.link.tx.mu.Unlock()
	if q.state == qpUnconnected {
		q.state, q.rnrTimeout = qpReady, rnrTimeout
	}
}

func (q *qp) holdSends() {
	q.link.tx.mu.Lock()
	defer q.link.tx.mu.Unlock()
	if q.state == qpReady {
		q.state = qpHeld
		q.leaveRotation()
	}
}

func (q *qp) orphan() {
	q.link.tx.mu.Lock()
	defer q.link.tx.mu.Unlock()
	if q.state != qpHeld {
		return
	}
	q.state = qpOrphaned
	if q.waiting.first != nil {
		q.fail(ibv.StatusRetryExceeded)
	}
}

// Flush does not wait: what the peer has published is already in the CQ, and
// what it publishes later gives its receive back to the SRQ.
func (q *qp) Flush() error {
	q.link.tx.mu.Lock()
	defer q.link.tx.mu.Unlock()
	if q.state < qpFailed {
		q.fail(ibv.StatusFlushed)
	}
	return nil
}

// fail puts the QP in the error state. The oldest queued send completes with
// status and the others are flushed. The caller holds tx.mu.
func (q *qp) fail(status ibv.Status) {
	l := q.link
	if l.ended() {
		l.own.ended.Store(1)
	} else if q.state == qpReady && l.peer.ended.Load() == 0 {
		q.cutShort.Store(true)
	}
	q.unpublished.Add(1)
	q.state = qpFailed
	l.rx.mu.Lock()
	q.cutoff = min(q.cutoff, l.published())
	l.rx.mu.Unlock()
	q.leaveRotation()
	for ; q.waiting.first != nil; status = ibv.StatusFlushed {
		q.completeFailed(q.waiting.first.postedSend, status)
		q.waiting.pop()
	}
}

func (q *qp) Close() error {
	l := q.link
	l.tx.mu.Lock()
	defer l.tx.mu.Unlock()
	if q.state == qpClosed {
		return nil
	}
	q.state = qpClosed
	q.leaveRotation()
	for q.waiting.first != nil {
		q.waiting.pop()
	}
	l.rx.mu.Lock()
	q.cutoff, l.rx.recentQP = 0, nil
	delete(l.rx.qps, q.num)
	l.rx.mu.Unlock()
	q.count(-1)
	census.Closed(census.QP)
	return nil
}
