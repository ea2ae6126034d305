package ibvtest

import (
	"bytes"
	"container/list"
	"context"
	"fmt"
	"net/netip"
	"sync"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

type endpointState uint8

const (
	fresh      endpointState = iota // resolved, or holding an unanswered request
	connecting                      // the dialer awaits the answer
	accepted                        // the acceptor awaits the dialer's confirmation
	connected
	abandoned // over without ever being connected
)

type endpoint struct {
	f             *Fabric
	dev           *device
	item          *list.Element // in dev.endpoints
	port, far     *port
	local, remote netip.AddrPort
	peer          *endpoint
	qp            *qp

	state   endpointState
	params  ibv.ConnParams
	request []byte // the private data of the request
	answer  []byte
	err     error // the outcome of Connect
	changed sync.Cond
	inbox   fifo[func()] // messages and events on their way here

	dialer, hungUp, heardHangUp, closed bool
}

func newEndpoint(near, far *port, local, remote netip.AddrPort) *endpoint {
	d := near.adapter.retain()
	e := &endpoint{f: d.f, dev: d, port: near, far: far, local: local, remote: remote}
	e.changed.L = &d.f.mu
	e.item = d.endpoints.PushBack(e)
	d.f.opened(census.Endpoint)
	return e
}

func (e *endpoint) Device() ibv.Device         { return e.dev }
func (e *endpoint) Port() int                  { return e.port.num }
func (e *endpoint) LocalAddr() netip.AddrPort  { return e.local }
func (e *endpoint) RemoteAddr() netip.AddrPort { return e.remote }
func (e *endpoint) PrivateData() []byte        { return e.request }

func (e *endpoint) CreateQP(domain ibv.PD, cfg ibv.QPConfig) (ibv.QP, error) {
	e.f.mu.Lock()
	defer e.f.mu.Unlock()
	if err := e.dev.enter("CreateQP", e.closed); err != nil {
		return nil, err
	}
	p, _ := domain.(*pd)
	if p == nil || p.dev != e.dev || p.closed {
		return nil, e.f.violation("CreateQP needs an open PD of the endpoint's device")
	}
	if e.qp != nil {
		return nil, e.f.violation("second CreateQP on one endpoint")
	}
	q, err := p.newQP(cfg)
	if err != nil {
		return nil, err
	}
	q.endpoint, q.port, e.qp = e, e.port, q
	q.state = ibv.StateInit
	return q, nil
}

// beginHandshake checks and keeps the terms of Connect or Accept.
func (e *endpoint) beginHandshake(name string, asDialer bool, params ibv.ConnParams) error {
	if err := e.dev.enter(name, e.closed); err != nil {
		return err
	}
	switch {
	case e.dialer != asDialer || e.state != fresh:
		return e.f.violation("%s on an endpoint that is not waiting for it", name)
	case e.qp == nil || e.qp.closed:
		return e.f.violation("%s without a QP", name)
	case e.qp.failed():
		return invalid("%s with a QP in error", name)
	case len(params.PrivateData) > ibv.MaxPrivateData:
		return invalid("%s with %d bytes of private data", name, len(params.PrivateData))
	case params.Retry > 6 || params.RNRRetry > ibv.EndlessRNRRetry || params.RNRDelay < 0 ||
		max(params.ResponderDepth, params.InitiatorDepth) > maxReadDepth:
		return invalid("%s with a retry count, delay or depth out of range", name)
	}
	e.params = params
	e.params.PrivateData = bytes.Clone(params.PrivateData)
	return nil
}

func (e *endpoint) Connect(ctx context.Context, params ibv.ConnParams) ([]byte, error) {
	defer context.AfterFunc(ctx, func() {
		e.f.mu.Lock()
		defer e.f.mu.Unlock()
		e.changed.Broadcast()
	})()
	e.f.mu.Lock()
	defer e.f.mu.Unlock()
	if err := e.beginHandshake("Connect", true, params); err != nil {
		return nil, err
	}
	if e.f.cfg.IPv4Only && e.remote.Addr().Is6() {
		e.state = abandoned
		return nil, fmt.Errorf("ibvtest: connect to %v: %w", e.remote, syscall.EAFNOSUPPORT)
	}
	e.state = connecting
	if ctx.Err() == nil {
		e.useTCPPort()
		e.send(&e.inbox, e.requestArrives)
	}
	e.dev.host.await(&e.changed, func() bool { return e.state != connecting }, func() bool { return ctx.Err() != nil })
	if e.state == connecting {
		e.finishConnect(ctx.Err())
	}
	if e.err != nil {
		return nil, e.err
	}
	e.qp.maySend = true
	return e.answer, nil
}

func (e *endpoint) Accept(params ibv.ConnParams) error {
	e.f.mu.Lock()
	defer e.f.mu.Unlock()
	if err := e.beginHandshake("Accept", false, params); err != nil {
		return err
	}
	// The dialer's withdrawal may or may not have arrived by now.
	if e.peer.state != connecting && e.f.chance(2) {
		e.state = abandoned
		return fmt.Errorf("ibvtest: Accept of a withdrawn request: %w", syscall.ECONNRESET)
	}
	e.state = accepted
	e.joinQPs()
	e.send(&e.peer.inbox, e.peer.onAccept)
	return nil
}

func (e *endpoint) Reject(privateData []byte) error {
	e.f.mu.Lock()
	defer e.f.mu.Unlock()
	if err := e.dev.enter("Reject", e.closed); err != nil {
		return err
	}
	switch {
	case e.dialer:
		return e.f.violation("Reject on a dialer's endpoint")
	case e.state != fresh:
		return invalid("Reject of a request that is answered or withdrawn")
	case len(privateData) > ibv.MaxPrivateData:
		return invalid("Reject with %d bytes of private data", len(privateData))
	}
	e.reject(privateData)
	return nil
}

func (e *endpoint) Disconnect() error {
	e.f.mu.Lock()
	defer e.f.mu.Unlock()
	if err := e.dev.enter("Disconnect", e.closed); err != nil {
		return err
	}
	if e.state == fresh {
		return invalid("Disconnect without a connection")
	}
	if q := e.qp; q != nil && !q.failed() {
		q.draining = q.socket.len > 0
		q.enterError()
	}
	e.hangUp()
	return nil
}

func (e *endpoint) Close() error {
	e.f.mu.Lock()
	defer e.f.mu.Unlock()
	switch {
	case e.closed:
		return nil
	case e.state == connecting:
		return e.f.violation("endpoint closed during Connect")
	case e.qp != nil && !e.qp.closed:
		return e.f.violation("endpoint closed before its QP")
	}
	e.free()
	return e.dev.host.call("Endpoint.Close")
}

func (e *endpoint) free() {
	e.closed = true
	if e.dialer {
		dialers, num := e.dev.host.dialers, e.local.Port()
		if dialers[num]--; dialers[num] == 0 {
			delete(dialers, num)
		}
	} else if e.state == fresh {
		e.reject(nil)
	}
	e.hangUp()
	// The peer may keep this endpoint alive, but not the program's handlers.
	e.params.OnEvent = nil
	if e.qp != nil {
		e.qp.onEvent = nil
	}
	e.dev.endpoints.Remove(e.item)
	e.dev.release()
	e.f.closed(census.Endpoint)
}
