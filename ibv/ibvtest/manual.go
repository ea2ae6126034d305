package ibvtest

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// psnMask covers the 24 bits of a packet sequence number.
const psnMask = 1<<24 - 1

type manualQP struct{ *qp }

var _ ibv.ManualPD = (*pd)(nil)

func (p *pd) CreateQP(cfg ibv.QPConfig) (ibv.ManualQP, error) {
	f := p.dev.f
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := p.dev.enter("CreateQP", p.closed); err != nil {
		return nil, err
	}
	if p.dev.adapter.iWARP {
		return nil, fmt.Errorf("ibvtest: iWARP connects only through its connection manager: %w", errors.ErrUnsupported)
	}
	q, err := p.newQP(cfg)
	if err != nil {
		return nil, err
	}
	return manualQP{q}, nil
}

func (q manualQP) enter(name string, from ibv.QPState) error {
	if err := q.dev.enter(name, q.closed); err != nil {
		return err
	}
	if q.state != from {
		return invalid("%s on a QP in state %s", name, q.state)
	}
	return nil
}

func (q manualQP) Init(attr ibv.InitAttr) error {
	q.f.mu.Lock()
	defer q.f.mu.Unlock()
	if err := q.enter("Init", ibv.StateReset); err != nil {
		return err
	}
	ports := q.dev.adapter.ports
	if attr.Port < 1 || attr.Port > len(ports) || attr.PKeyIndex != 0 {
		return invalid("Init with %+v", attr)
	}
	q.port, q.access = ports[attr.Port-1], attr.Access
	q.state = ibv.StateInit
	return nil
}

func (q manualQP) ReadyToReceive(attr ibv.ReceiveAttr) error {
	q.f.mu.Lock()
	defer q.f.mu.Unlock()
	if err := q.enter("ReadyToReceive", ibv.StateInit); err != nil {
		return err
	}
	if !slices.Contains([]int{256, 512, 1024, 2048, 4096}, attr.MTU) || attr.ResponderDepth > maxReadDepth ||
		attr.GID != (ibv.GID{}) && attr.GIDIndex != 0 {
		return invalid("ReadyToReceive with %+v", attr)
	}
	q.peer, q.peerNum, q.recvPSN = q.f.findQP(attr), attr.QP, attr.PSN&psnMask
	q.mtu, q.responderDepth, q.rnrDelay = attr.MTU, attr.ResponderDepth, attr.RNRDelay
	q.state = ibv.StateReadyToReceive
	if q.peer != nil {
		q.peer.recheckObstacle()
	}
	return nil
}

// findQP returns nil for a wrong address, which only a send will notice.
func (f *Fabric) findQP(attr ibv.ReceiveAttr) *qp {
	var p *port
	if attr.GID != (ibv.GID{}) {
		p = f.byAddr[netip.AddrFrom16(attr.GID).Unmap()]
	} else if attr.LID > 0 && int(attr.LID) <= len(f.ports) {
		p = f.ports[attr.LID-1]
	}
	if p == nil || p.adapter.device == nil {
		return nil
	}
	if qps := p.adapter.device.qps; uint64(attr.QP-firstQPNum) < uint64(len(qps)) {
		return qps[attr.QP-firstQPNum]
	}
	return nil
}

func (q manualQP) ReadyToSend(attr ibv.SendAttr) error {
	q.f.mu.Lock()
	defer q.f.mu.Unlock()
	if err := q.enter("ReadyToSend", ibv.StateReadyToReceive); err != nil {
		return err
	}
	if max(attr.Retry, attr.RNRRetry) > 7 || attr.InitiatorDepth > maxReadDepth || attr.AckTimeout < 0 {
		return invalid("ReadyToSend with %+v", attr)
	}
	q.sendPSN, q.rnrRetry, q.initiatorDepth = attr.PSN&psnMask, attr.RNRRetry, attr.InitiatorDepth
	if attr.AckTimeout > 0 {
		// The program may count on its own figures while the peer gets ready.
		q.retryTimeout = max(q.f.cfg.RetryTimeout, attr.AckTimeout*time.Duration(attr.Retry+1))
	}
	q.maySend = true
	q.state = ibv.StateReadyToSend
	return nil
}
