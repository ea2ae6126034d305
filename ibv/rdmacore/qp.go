//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/ccall"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

// maxInline is past what any adapter grants.
const maxInline = 1024

type queuePair struct {
	object
	send, recv workQueue
	num        uint32
	shared     bool
	onEvent    func(ibv.Event)
	// onFirstPacket, if set, hears that data has overtaken the handshake.
	onFirstPacket func()
	// started says that the QP may have been ready to receive.
	started atomic.Bool
	// lastWQE is closed once the QP will take nothing more from its SRQ.
	lastWQE     chan struct{}
	lastWQEOnce sync.Once
}

var (
	_ ibv.OneSidedQP  = (*queuePair)(nil)
	_ ibv.QueryableQP = (*queuePair)(nil)
)

func (pd *protectionDomain) initAttr(cfg ibv.QPConfig) (abi.QPInitAttr, error) {
	d := pd.device
	cq, ok := cfg.CQ.(*completionQueue)
	if !ok || cq.device != d {
		return abi.QPInitAttr{}, invalid("a QP needs a CQ of its own device")
	}
	attr := abi.QPInitAttr{
		SendCQ: cq.handle, RecvCQ: cq.handle, Type: abi.IBV_QPT_RC,
		MaxSendWR: uint32(cfg.SendDepth), MaxSendSGE: uint32(max(1, cfg.MaxSGE)),
		MaxInline: uint32(min(max(0, cfg.Inline), d.traits.inline)),
	}
	var recvErr error
	if cfg.SRQ == nil {
		attr.MaxRecvWR, attr.MaxRecvSGE = uint32(max(1, cfg.RecvDepth)), 1
		recvErr = check.Range("receive depth", cfg.RecvDepth, 0, d.attr.MaxRecvDepth)
	} else if srq, ok := cfg.SRQ.(*sharedReceiveQueue); ok && srq.device == d {
		attr.SRQ = srq.handle
	} else {
		recvErr = invalid("the SRQ is another device's")
	}
	return attr, errors.Join(d.err(), checkBubble(), recvErr, check.SendQueue(cfg, d.attr))
}

func (pd *protectionDomain) createQP(cfg ibv.QPConfig, onFirstPacket func()) (*queuePair, error) {
	wish, err := pd.initAttr(cfg)
	if err != nil {
		return nil, err
	}
	// No attribute gives the inline limit, and asking for too much fails.
	var handle uintptr
	var granted abi.QPInitAttr
	for {
		granted = wish
		if handle, err = lib.createQP.create(pd.handle, uintptr(unsafe.Pointer(&granted))); err == nil {
			break
		}
		if wish.MaxInline == 0 {
			return nil, explainPinning(err)
		}
		wish.MaxInline = lowerInline(wish.MaxInline)
	}
	context, home := pd.device.context, newScratchHome()
	q := &queuePair{
		send: workQueue{
			name: "ibv_post_send", post: ccall.Direct(context.PostSend, handle, 0, 0), home: home,
			maxSGE: int(wish.MaxSendSGE), maxReadSGE: pd.device.attr.MaxReadSGE,
			maxInline: min(int(granted.MaxInline), pd.device.traits.inline),
		},
		recv: workQueue{name: "ibv_post_recv", post: ccall.Direct(context.PostRecv, handle, 0, 0), home: home},
		num:  at[abi.QP](handle).Num, shared: cfg.SRQ != nil,
		onEvent: cfg.OnEvent, onFirstPacket: onFirstPacket, lastWQE: make(chan struct{}),
	}
	q.adopt(pd.device, handle, census.QP, q.onAsync)
	return q, nil
}

func (q *queuePair) onAsync(event int32) {
	switch event {
	case abi.IBV_EVENT_QP_FATAL, abi.IBV_EVENT_QP_REQ_ERR, abi.IBV_EVENT_QP_ACCESS_ERR:
		emit(q.onEvent, ibv.Event{Type: ibv.EventQPError, Status: int(event)})
	case abi.IBV_EVENT_QP_LAST_WQE_REACHED:
		q.onLastWQE()
	case abi.IBV_EVENT_COMM_EST:
		if q.onFirstPacket != nil {
			q.onFirstPacket()
		}
	}
}

func (q *queuePair) Num() uint32 { return q.num }

func (q *queuePair) MaxInline() int { return q.send.maxInline }

func (q *queuePair) PostSend(requests []ibv.SendRequest) (int, error) {
	posted, err := q.send.postSend(requests)
	if err != nil {
		err = q.explainPost(err, q.device.iWARP)
	}
	return posted, err
}

func (q *queuePair) PostOneSided(requests []ibv.OneSidedRequest) (int, error) {
	// Here EINVAL may as well mean an operation that iWARP lacks.
	posted, err := q.send.postOneSided(requests)
	if err != nil {
		err = q.explainPost(err, false)
	}
	return posted, err
}

func (q *queuePair) PostRecv(requests []ibv.RecvRequest) (int, error) {
	if q.shared {
		return 0, invalid("the QP receives through an SRQ")
	}
	posted, err := q.recv.postRecv(requests)
	if err != nil {
		err = q.explainPost(err, q.device.iWARP)
	}
	return posted, err
}

// explainPost reads the refusal of a request that was checked here already. On a
// failed QP, MANA says EINVAL and erdma EIO. On one whose connection has ended,
// which the library may not know yet, cxgb4 says EINVAL and siw ENOTCONN.
func (q *queuePair) explainPost(err error, mayHaveEnded bool) error {
	if _, byDriver := errors.AsType[*os.SyscallError](err); !byDriver {
		return err
	}
	if at[abi.QP](q.handle).State == abi.IBV_QPS_ERR ||
		mayHaveEnded && (errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ENOTCONN)) {
		return &ibv.StatusError{Status: ibv.StatusFlushed}
	}
	return err
}

// modify is safe against Close, since the QP's endpoint outlives it.
func (q *queuePair) modify(attr *abi.QPAttr, mask int32) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.destroyed {
		return net.ErrClosed
	}
	if attr.State == abi.IBV_QPS_RTR {
		q.started.Store(true)
	}
	return lib.modifyQP.run(q.handle, uintptr(unsafe.Pointer(attr)), uintptr(mask))
}

func (q *queuePair) fail() error {
	return q.modify(&abi.QPAttr{State: abi.IBV_QPS_ERR}, abi.IBV_QP_STATE)
}

var qpStates = map[int32]ibv.QPState{
	abi.IBV_QPS_RESET: ibv.StateReset,
	abi.IBV_QPS_INIT:  ibv.StateInit,
	abi.IBV_QPS_RTR:   ibv.StateReadyToReceive,
	abi.IBV_QPS_RTS:   ibv.StateReadyToSend,
	abi.IBV_QPS_SQD:   ibv.StateDraining,
}

func (q *queuePair) Query() (ibv.QPAttr, error) {
	const mask = abi.IBV_QP_STATE | abi.IBV_QP_PATH_MTU | abi.IBV_QP_DEST_QPN
	var attr abi.QPAttr
	var created abi.QPInitAttr
	if err := lib.queryQP.run(q.handle, uintptr(unsafe.Pointer(&attr)), mask, uintptr(unsafe.Pointer(&created))); err != nil {
		return ibv.QPAttr{}, err
	}
	state, ok := qpStates[attr.State]
	if !ok {
		state = ibv.StateError
	}
	return ibv.QPAttr{State: state, MTU: mtuBytes(attr.MTU), PeerQP: attr.PeerQP}, nil
}

func (q *queuePair) Close() error { return q.destroy(&lib.destroyQP, nil) }
