//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"net/netip"
	"sync"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

// A stage is how far an endpoint has come.
type stage uint8

const (
	stageResolved   stage = iota // a dialer before Connect
	stageRequested               // a request that awaits its answer
	stageConnecting              // Connect awaits the answer
	stageConnected               // events go to the program
	stageEnded                   // refused, given up or closed
)

type endpoint struct {
	id            *cmID
	device        *device
	port          int
	local, remote netip.AddrPort
	path          ibv.Path
	// request is the event that made an accepting endpoint.
	request     cmEvent
	unsubscribe func()
	// answer takes the event that ends stageConnecting.
	answer chan cmEvent
	close  sync.Once

	mu      sync.Mutex
	stage   stage
	qp      *queuePair
	onEvent func(ibv.Event)
}

// newEndpoint takes over an id that has a device, unless it fails. onDeviceEnd,
// if set, hears of that device's end at every stage.
func newEndpoint(id *cmID, at stage, path ibv.Path, onDeviceEnd func()) (*endpoint, error) {
	d, err := retainDevice(id.raw.Verbs.Device)
	if err != nil {
		return nil, err
	}
	e := &endpoint{
		id: id, device: d, port: int(id.raw.Port), path: path, stage: at,
		local: fromSockaddr(&id.raw.Local), remote: fromSockaddr(&id.raw.Remote),
		answer: make(chan cmEvent, 1),
	}
	e.unsubscribe = d.Subscribe(func(event ibv.Event) {
		if !endsDevice(event) {
			return
		}
		e.report(ibv.Event{Type: ibv.EventDeviceRemoved})
		if onDeviceEnd != nil {
			onDeviceEnd()
		}
	})
	id.setHandler(e.onCMEvent)
	census.Opened(census.Endpoint)
	return e, nil
}

var connectionEvents = map[int32]ibv.EventType{
	abi.RDMA_CM_EVENT_ESTABLISHED:   ibv.EventEstablished,
	abi.RDMA_CM_EVENT_DISCONNECTED:  ibv.EventDisconnected,
	abi.RDMA_CM_EVENT_REJECTED:      ibv.EventRejected,
	abi.RDMA_CM_EVENT_UNREACHABLE:   ibv.EventUnreachable,
	abi.RDMA_CM_EVENT_CONNECT_ERROR: ibv.EventConnectError,
	abi.RDMA_CM_EVENT_ADDR_CHANGE:   ibv.EventAddrChange,
}

func (event cmEvent) toIBV() ibv.Event {
	return ibv.Event{Type: connectionEvents[event.kind], Status: int(event.status)}
}

// accepted says whether an answer is the peer's yes: a response on InfiniBand
// and RoCE, where the QP is ours to start, and on iWARP the finished connection.
func (event cmEvent) accepted() bool {
	return event.kind == abi.RDMA_CM_EVENT_CONNECT_RESPONSE || event.kind == abi.RDMA_CM_EVENT_ESTABLISHED
}

func (e *endpoint) onCMEvent(event cmEvent) {
	switch {
	case event.kind == abi.RDMA_CM_EVENT_DEVICE_REMOVAL:
		e.device.removed()
	case !event.accepted() && event.toIBV().Type == 0:
		// The end of time-wait concerns nobody.
	case event.accepted() && e.advance(stageConnecting, stageConnected), e.advance(stageConnecting, stageEnded):
		e.answer <- event
	case event.toIBV().Type != 0:
		e.report(event.toIBV())
	}
}

func (e *endpoint) advance(from, to stage) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.stage != from {
		return false
	}
	e.stage = to
	return true
}

// end stops the events, and returns the stage that the endpoint was at.
func (e *endpoint) end() stage {
	e.mu.Lock()
	defer e.mu.Unlock()
	previous := e.stage
	e.stage = stageEnded
	return previous
}

func (e *endpoint) report(event ibv.Event) {
	e.mu.Lock()
	handler, connected := e.onEvent, e.stage == stageConnected
	e.mu.Unlock()
	if connected {
		emit(handler, event)
	}
}

func (e *endpoint) Device() ibv.Device { return e.device }

func (e *endpoint) Port() int { return e.port }

func (e *endpoint) LocalAddr() netip.AddrPort { return e.local }

func (e *endpoint) RemoteAddr() netip.AddrPort { return e.remote }

func (e *endpoint) PrivateData() []byte { return e.request.data }

func (e *endpoint) queuePair() *queuePair {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.qp
}

func (e *endpoint) CreateQP(pd ibv.PD, cfg ibv.QPConfig) (ibv.QP, error) {
	domain, ok := pd.(*protectionDomain)
	if !ok || domain.device != e.device {
		return nil, invalid("the PD is not of the endpoint's device")
	}
	if e.queuePair() != nil {
		return nil, invalid("the endpoint has a QP already")
	}
	q, err := domain.createQP(cfg, func() { go e.notifyEstablished() })
	if err != nil {
		return nil, err
	}
	if err := e.introduceQP(q); err != nil {
		_ = q.Close()
		return nil, e.setupError(err)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.qp = q
	return q, nil
}

// notifyEstablished stands in for a lost last message of the handshake. It fails
// with EISCONN if that has come after all.
func (e *endpoint) notifyEstablished() {
	_ = e.id.use(func(id uintptr) error { return lib.notify.run(id, abi.IBV_EVENT_COMM_EST) })
}

func (e *endpoint) Reject(privateData []byte) error {
	if err := check.ConnParams(ibv.ConnParams{PrivateData: privateData}); err != nil {
		return err
	}
	if !e.advance(stageRequested, stageEnded) {
		return invalid("the endpoint has no request to answer")
	}
	return e.ignoreIfEnded(e.id.reject(privateData))
}

func (e *endpoint) Disconnect() error {
	// On iWARP the kernel moves the QP itself, and closes its TCP stream in order.
	if q := e.queuePair(); q != nil && !e.device.iWARP {
		_ = q.fail() // It may be closed or failed already.
	}
	return e.ignoreIfEnded(e.id.use(func(id uintptr) error { return lib.disconnect.run(id) }))
}

// ignoreIfEnded drops the error of ending what the peer or the device has ended.
func (e *endpoint) ignoreIfEnded(err error) error {
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.ENXIO) || e.device.err() != nil {
		return nil //nolint:nilerr // The goal is met.
	}
	return err
}

func (e *endpoint) Close() error {
	e.close.Do(func() {
		e.unsubscribe()
		if e.end() == stageRequested {
			e.id.refuse()
		} else {
			e.id.close()
		}
		e.device.Release()
		census.Closed(census.Endpoint)
	})
	return nil
}
