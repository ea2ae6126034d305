package shm

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

const (
	// maxEndpoints bounds the connections of one link.
	maxEndpoints = 64000
	// maxRNRDelay is also the default, as on an adapter.
	maxRNRDelay = 655360 * time.Microsecond
)

type endpointState uint8

const (
	resolved   endpointState = iota // a dialer before Connect
	connecting                      // a dialer that waits for the answer
	requested                       // an acceptor that owes the answer
	connected
	over
)

// An endpoint is one end of a connection. Its changing fields are guarded by
// link.mu.
type endpoint struct {
	link *link
	// source, with sourcePort, is the dialer's address and target the listener's.
	source netip.Addr
	target netip.AddrPort
	// sourcePort may change until Connect returns, unless portBound.
	sourcePort atomic.Uint32
	portBound  bool
	zone       uint32
	lease      lease
	id         uint32
	state      endpointState
	closed     bool
	expendable bool
	// decided says that Connect has its outcome: failure, or else private.
	decided atomic.Bool
	failure error
	private []byte
	// rnrTimeout is how long the peer lets a send wait for a receive.
	rnrTimeout time.Duration
	// parked is closed for a Connect that has stopped spinning.
	parked  chan struct{}
	qp      *qp
	onEvent func(ibv.Event)
}

// dial makes an endpoint, which takes over the caller's reference. bound is the
// source that the caller asked for. It runs on the caller's thread.
func (l *link) dial(r route, bound netip.AddrPort) (*endpoint, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.endpoints) >= maxEndpoints {
		return nil, connections.Reached(unix.ENOMEM)
	}
	e := &endpoint{link: l, portBound: bound.Port() != 0}
	port, err := l.leasePort(&e.lease, r, bound)
	if err != nil {
		return nil, err
	}
	e.setAddresses(r, port)
	for l.lastID++; l.lastID == 0 || l.endpoints[l.lastID] != nil; {
		l.lastID++
	}
	e.id, l.endpoints[l.lastID] = l.lastID, e
	census.Opened(census.Endpoint)
	return e, nil
}

func (l *link) leasePort(holder *lease, r route, bound netip.AddrPort) (uint16, error) {
	table := &l.provider.dialed
	if bound.Port() != 0 {
		if !table.bind(holder, r, bound.Port(), bound.Addr().IsUnspecified()) {
			return 0, systemError("bind", unix.EADDRINUSE)
		}
		return bound.Port(), nil
	}
	if l.ephemeral == nil || time.Since(l.ephemeral.read) > ephemeralLifetime {
		if fresh, err := readEphemeralPorts(); err == nil {
			l.ephemeral = fresh
		} else if l.ephemeral == nil {
			return 0, err
		}
	}
	port, ok := table.choose(holder, r, 0, l.ephemeral)
	if !ok {
		return 0, sourcePorts.Reached(unix.EADDRNOTAVAIL)
	}
	return port, nil
}

func (e *endpoint) setAddresses(r route, sourcePort uint16) {
	s := e.link.socket
	e.source, e.zone = s.withZone(r.source, r.zone), r.zone
	e.target = netip.AddrPortFrom(s.withZone(r.target.Addr(), r.zone), r.target.Port())
	e.sourcePort.Store(uint32(sourcePort))
}

var _ ibv.LocalDevice = (*link)(nil)

func (l *link) Peer() ibv.Process { return l.socket.process }

func (e *endpoint) Device() ibv.Device         { return e.link }
func (e *endpoint) Port() int                  { return 1 }
func (e *endpoint) LocalAddr() netip.AddrPort  { return e.addrOf(e.link.listener == nil) }
func (e *endpoint) RemoteAddr() netip.AddrPort { return e.addrOf(e.link.listener != nil) }

func (e *endpoint) addrOf(dialer bool) netip.AddrPort {
	if dialer {
		return netip.AddrPortFrom(e.source, uint16(e.sourcePort.Load()))
	}
	return e.target
}

func (e *endpoint) PrivateData() []byte {
	if e.link.listener == nil {
		return nil
	}
	return e.private
}

// message encodes this end's terms.
func (e *endpoint) message(kind controlKind, params ibv.ConnParams) (controlMessage, error) {
	m := controlMessage{id: e.id, kind: kind, rnrRetry: params.RNRRetry, sourcePort: uint16(e.sourcePort.Load())}
	m.rnrMicros = uint32((min(params.RNRDelay, maxRNRDelay) + time.Microsecond - 1) / time.Microsecond)
	m.privateLen = uint8(copy(m.private[:], params.PrivateData))
	if params.RNRDelay < 0 {
		return m, invalid("RNRDelay is negative")
	}
	return m, check.ConnParams(params)
}

func (e *endpoint) recordPeerTerms(m *controlMessage) {
	e.private = slices.Clone(m.private[:m.privateLen])
	e.rnrTimeout = math.MaxInt64
	if m.rnrRetry != ibv.EndlessRNRRetry {
		delay := min(cmp.Or(time.Duration(m.rnrMicros)*time.Microsecond, maxRNRDelay), maxRNRDelay)
		e.rnrTimeout = time.Duration(m.rnrRetry) * delay
	}
}

func (e *endpoint) Connect(ctx context.Context, params ibv.ConnParams) ([]byte, error) {
	m, err := e.message(controlRequest, params)
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return nil, err
	}
	m.source, m.target, m.targetPort, m.zone = e.source.As16(), e.target.Addr().As16(), e.target.Port(), e.zone
	if m.portTerms = replaceFreely; e.portBound {
		m.portTerms = replaceNever
	}
	if err := e.request(&m, params.OnEvent); err != nil {
		return nil, err
	}
	e.spinForAnswer()
	if !e.decided.Load() {
		e.parkForAnswer(ctx)
	}
	if e.failure != nil {
		return nil, e.failure
	}
	return e.private, nil
}

func (e *endpoint) request(m *controlMessage, onEvent func(ibv.Event)) error {
	l := e.link
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case e.state != resolved || e.qp == nil:
		return invalid("Connect needs a fresh endpoint from Resolve, with a QP")
	case l.ended():
		return refusal(l.ending.Load().cause)
	case len(l.control.overflow) >= maxEndpoints:
		return refusedBacklog.err()
	}
	e.state, e.onEvent = connecting, onEvent
	e.qp.startReceiving()
	l.sendControl(m)
	return nil
}

// spinForAnswer does the work of serve for a moment, which
// spares the peer a system call and this end two wakeups.
func (e *endpoint) spinForAnswer() {
	l := e.link
	if !l.connectSpin.begin() {
		return
	}
	l.controlBell.disarm()
	l.connectSpin.run(func() bool {
		l.advance()
		return e.decided.Load()
	})
	l.controlBell.arm()
	if l.needsService() {
		l.service.kick()
	}
}

func (e *endpoint) parkForAnswer(ctx context.Context) {
	l, parked := e.link, make(chan struct{})
	l.mu.Lock()
	e.parked = parked
	decided := e.decided.Load()
	l.mu.Unlock()
	if decided {
		return
	}
	select {
	case <-parked:
	case <-ctx.Done():
		l.mu.Lock()
		defer l.mu.Unlock()
		if e.state == connecting {
			e.hangUp(ctx.Err())
		}
	}
}

func (e *endpoint) answered(m *controlMessage) {
	e.recordPeerTerms(m)
	if m.kind == controlReject {
		e.decide(over, cmp.Or[error](m.verdict.err(), &ibv.RejectError{PrivateData: e.private}))
		return
	}
	if port := uint32(m.sourcePort); port != 0 && !e.portBound && e.sourcePort.Swap(port) != port {
		e.link.provider.dialed.move(&e.lease, m.sourcePort)
	}
	e.qp.startSending(e.rnrTimeout)
	e.decide(connected, nil)
}

func (e *endpoint) decide(state endpointState, failure error) {
	e.state, e.failure = state, failure
	e.decided.Store(true)
	if e.parked != nil {
		close(e.parked)
		e.parked = nil
	}
}

// refusal is the error of a dial whose peer left.
func refusal(cause error) error {
	if cause == nil {
		return errRefused
	}
	if errors.Is(cause, unix.ECONNREFUSED) {
		return cause // the listener's verdict
	}
	return &ibv.EventError{Event: ibv.Event{Type: ibv.EventConnectError, Cause: cause}}
}

func (e *endpoint) peerLeft(cause error) {
	e.link.noteShed()
	e.lease.disconnected.Store(true)
	switch e.state {
	case connecting:
		e.decide(over, refusal(cause))
	case requested:
		e.state, e.failure = over, &ibv.EventError{Event: ibv.Event{Type: ibv.EventRejected, Cause: cause}}
	case connected:
		e.state = over
		e.qp.holdSends()
		// The QP's sends fail only once the handler has run.
		e.link.events.add(func() {
			if e.onEvent != nil {
				e.onEvent(ibv.Event{Type: ibv.EventDisconnected, Cause: cause})
			}
			e.qp.orphan()
		})
	case resolved, over:
	}
}

func (e *endpoint) Accept(params ibv.ConnParams) error {
	m, err := e.message(controlAccept, params)
	if err != nil {
		return err
	}
	l := e.link
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case e.failure != nil:
		return e.failure
	case e.state != requested || e.qp == nil:
		return invalid("Accept needs an unanswered request, with a QP")
	}
	e.state, e.onEvent = connected, params.OnEvent
	e.qp.startReceiving()
	e.qp.startSending(e.rnrTimeout)
	l.sendControl(&m)
	l.notify(e.onEvent, ibv.Event{Type: ibv.EventEstablished})
	return nil
}

func (e *endpoint) Reject(privateData []byte) error {
	m, err := e.message(controlReject, ibv.ConnParams{PrivateData: privateData})
	if err != nil {
		return err
	}
	l := e.link
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case e.state == requested:
		e.state = over
		e.lease.disconnected.Store(true)
		l.sendControl(&m)
	case e.failure == nil || l.listener == nil:
		return invalid("Reject needs an unanswered request")
	}
	return nil
}

func (e *endpoint) Disconnect() error {
	e.link.mu.Lock()
	defer e.link.mu.Unlock()
	e.hangUp(unix.ECONNABORTED)
	return nil
}

// hangUp stops the QP first, so that no message follows the disconnect. A
// waiting Connect fails with failure.
func (e *endpoint) hangUp(failure error) {
	e.lease.disconnected.Store(true)
	if e.qp != nil {
		_ = e.qp.Flush()
	}
	switch e.state {
	case requested:
		e.link.sendControl(&controlMessage{id: e.id, kind: controlReject})
	case connecting:
		e.decide(over, failure)
		fallthrough
	case connected:
		e.link.sendControl(&controlMessage{id: e.id, kind: controlDisconnect})
	case resolved, over:
	}
	e.state = over
}

func (e *endpoint) Close() error {
	l := e.link
	l.mu.Lock()
	if e.closed {
		l.mu.Unlock()
		return nil
	}
	e.closed = true
	e.hangUp(unix.ECONNABORTED)
	delete(l.endpoints, e.id)
	if l.listener == nil {
		l.provider.dialed.release(&e.lease)
	} else {
		l.provider.accepted.release(&e.lease)
	}
	l.mu.Unlock()
	census.Closed(census.Endpoint)
	l.Release()
	return nil
}
