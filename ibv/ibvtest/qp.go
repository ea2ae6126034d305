package ibvtest

import (
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

type qp struct {
	f        *Fabric
	dev      *device
	pd       *pd
	cq       *cq
	srq      *srq
	rq       *recvQueue // the SRQ's, or its own
	endpoint *endpoint  // nil for a manual QP
	onEvent  func(ibv.Event)
	num      uint32
	ring     ring
	unpolled int // its entries in the CQ

	sendDepth, maxSGE, maxInline int

	state           ibv.QPState
	maySend, closed bool

	// The terms of the connection.
	port                           *port
	peer                           *qp
	peerNum, sendPSN, recvPSN      uint32
	mtu                            int
	access                         ibv.Access
	rnrRetry                       uint8
	initiatorDepth, responderDepth uint8
	rnrDelay                       time.Duration
	retryTimeout                   time.Duration // 0: for ever

	// sq holds the requests from number retired on. Those before executed have
	// left, and those before completed are over but may not be polled yet.
	sq                           fifo[*request]
	retired, completed, executed uint64
	activeCalls                  atomic.Int32
	// socket holds copies of the iWARP sends that are buffered locally.
	socket   fifo[*request]
	draining bool // the socket outlives the QP, for a graceful disconnect

	blocked           obstacle
	wait              uint64 // changes whenever blocked does
	hasTurn           bool
	sendDue, ackDue   bool
	sendTask, ackTask func()
}

var (
	_ ibv.OneSidedQP  = (*qp)(nil)
	_ ibv.QueryableQP = (*qp)(nil)
)

func (p *pd) newQP(cfg ibv.QPConfig) (*qp, error) {
	d, f := p.dev, p.dev.f
	q := &qp{
		f: f, dev: d, pd: p, onEvent: cfg.OnEvent, state: ibv.StateReset,
		sendDepth: cfg.SendDepth, maxSGE: max(cfg.MaxSGE, 1),
	}
	q.cq, _ = cfg.CQ.(*cq)
	if q.srq, _ = cfg.SRQ.(*srq); q.srq != nil {
		cfg.RecvDepth = 0
	}
	switch {
	case q.cq == nil || q.cq.dev != d || q.cq.closed:
		return nil, f.violation("CreateQP needs an open CQ of the same device")
	case cfg.SRQ != nil && (q.srq == nil || q.srq.pd.dev != d || q.srq.closed):
		return nil, f.violation("CreateQP with an SRQ that is closed or of another device")
	case min(cfg.SendDepth, cfg.RecvDepth, cfg.MaxSGE, cfg.Inline) < 0,
		max(cfg.SendDepth, cfg.RecvDepth) > maxQueueDepth, cfg.MaxSGE > f.cfg.MaxSGE:
		return nil, invalid("QP with depths %d and %d, %d SGEs and %d bytes inline", cfg.SendDepth, cfg.RecvDepth, cfg.MaxSGE, cfg.Inline)
	case q.cq.dead || q.srq != nil && q.srq.dead:
		return nil, fmt.Errorf("ibvtest: CreateQP on a CQ or SRQ in error: %w", syscall.EIO)
	case len(d.qps)-len(d.freeQPs) >= f.cfg.MaxQP:
		return nil, fmt.Errorf("ibvtest: all %d QPs of the device are in use: %w", f.cfg.MaxQP, syscall.ENOMEM)
	}
	slotSize, granted := f.cfg.sendSlot(q.maxSGE, cfg.Inline)
	size := ringSize(q.sendDepth, slotSize)
	if f.cfg.MLX5Rings && size > mlx5MaxSendRing {
		return nil, invalid("send ring of %d bytes", size)
	}
	if q.srq == nil {
		size += f.cfg.recvRing(cfg.RecvDepth)
	}
	var err error
	if q.ring, err = d.pinRing(size + f.cfg.QPOverhead); err != nil {
		return nil, err
	}
	q.maxInline = granted
	if q.srq != nil {
		q.rq = &q.srq.recvQueue
		q.srq.qps++
	} else {
		q.rq = &recvQueue{pd: p, depth: cfg.RecvDepth}
	}
	if f.delayed {
		q.sendTask, q.ackTask = q.sendSome, q.ackSome
	}
	q.takeNumber()
	q.cq.qps++
	p.users++
	f.opened(census.QP)
	return q, nil
}

func (q *qp) takeNumber() {
	d := q.dev
	index := len(d.qps)
	if last := len(d.freeQPs) - 1; last >= 0 {
		index, d.freeQPs = d.freeQPs[last], d.freeQPs[:last]
	} else {
		d.qps = append(d.qps, nil)
	}
	d.qps[index], q.num = q, uint32(index+firstQPNum)
}

func (q *qp) failed() bool { return q.state == ibv.StateError }

func (q *qp) Num() uint32    { return q.num }
func (q *qp) MaxInline() int { return q.maxInline }

func (q *qp) Query() (ibv.QPAttr, error) {
	q.f.mu.Lock()
	defer q.f.mu.Unlock()
	if err := q.dev.enter("QP.Query", q.closed); err != nil {
		return ibv.QPAttr{}, err
	}
	return ibv.QPAttr{State: q.state, MTU: q.mtu, PeerQP: q.peerNum}, nil
}

func (q *qp) PostRecv(requests []ibv.RecvRequest) (int, error) {
	activeCalls := q.rq.activeCalls.Add(1)
	defer q.rq.activeCalls.Add(-1)
	q.f.mu.Lock()
	defer q.f.mu.Unlock()
	if err := q.dev.enter("QP.PostRecv", q.closed); err != nil {
		return 0, err
	}
	if q.srq != nil {
		return 0, q.f.violation("PostRecv on a QP that has an SRQ")
	}
	if q.state == ibv.StateReset {
		return 0, q.f.violation("PostRecv before Init")
	}
	if err := q.refusesPosts(); err != nil {
		return 0, err
	}
	n, err := q.rq.post(requests, activeCalls)
	if q.failed() {
		q.flush()
	}
	q.rq.offer()
	return n, err
}

// refusesPosts is what cxgb4, siw and MANA do instead of flushing a late request.
func (q *qp) refusesPosts() error {
	if q.failed() && (q.dev.adapter.iWARP || q.f.cfg.RefusesLatePosts) {
		return &ibv.StatusError{Status: ibv.StatusFlushed}
	}
	return nil
}

func (q *qp) Flush() error {
	err := q.fail()
	if err == nil && q.srq != nil && q.f.cfg.NoLastWQEEvent {
		time.Sleep(lastWQEGrace)
	}
	return err
}

func (q *qp) fail() error {
	q.f.mu.Lock()
	defer q.f.mu.Unlock()
	if err := q.dev.enter("QP.Flush", q.closed); err != nil {
		return err
	}
	q.f.maybeRunEarly(2)
	q.enterError()
	return nil
}

// fault is an error that no completion reports.
func (q *qp) fault() {
	if !q.failed() {
		q.dev.raise(q.onEvent, &q.closed, ibv.EventQPError)
		q.enterError()
	}
}

func (q *qp) enterError() {
	if q.failed() {
		return
	}
	q.state = ibv.StateError
	q.flush()
	q.leaveConnection()
}

// leaveConnection follows a failure or Close.
func (q *qp) leaveConnection() {
	if !q.draining {
		q.dropSocket()
		if q.dev.adapter.iWARP {
			// The QP is the TCP connection, and takes it along.
			q.endpoint.hangUp()
		}
	}
	if q.peer != nil {
		q.peer.recheckObstacle()
	}
}

// flush completes every request of a QP in error, even those that arrived but
// were not yet acknowledged.
func (q *qp) flush() {
	q.executed = q.retired + uint64(q.sq.len)
	for q.completed < q.executed {
		// On iWARP a refusal comes with the end of the connection.
		status := (*q.sq.at(int(q.completed - q.retired))).status
		if status == ibv.StatusSuccess || !q.dev.adapter.iWARP {
			status = ibv.StatusFlushed
		}
		q.complete(status)
	}
	for q.srq == nil && q.rq.buffers.len > 0 {
		b := q.rq.buffers.pop()
		q.cq.add(cqEntry{Completion: ibv.Completion{ID: b.id, Status: ibv.StatusFlushed}, qp: q, region: b.region})
	}
}

func (q *qp) Close() error {
	d := q.dev
	q.f.mu.Lock()
	defer q.f.mu.Unlock()
	if q.closed {
		return nil
	}
	q.f.maybeRunEarly(2)
	q.closed = true
	q.state = ibv.StateError
	q.cq.erase(q)
	q.executed = q.retired + uint64(q.sq.len)
	q.completed = q.executed
	q.retire(q.executed, false)
	if q.srq != nil {
		q.srq.qps--
	} else {
		q.rq.discard()
	}
	q.leaveConnection()
	index := int(q.num - firstQPNum)
	d.qps[index], d.freeQPs = nil, append(d.freeQPs, index)
	q.cq.qps--
	q.pd.users--
	d.unpinRing(q.ring)
	q.f.closed(census.QP)
	return d.host.call("QP.Close")
}
