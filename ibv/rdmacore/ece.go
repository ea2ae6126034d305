//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"unsafe"

	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// Enhanced connection establishment (ECE) lets two adapters of one vendor agree on
// options, such as selective repeat, in the handshake. librdmacm does these steps
// only for a QP that is attached to its id. None of them can fail a connection:
// an end that cannot take part offers no options.

// introduceQP takes a new QP to INIT, and gives the id the options to send: all
// that the QP has or, in an answer, those left of the request's.
func (e *endpoint) introduceQP(q *queuePair) error {
	own := q.queryECE()
	answering := own.Vendor != 0 && e.remoteECE().Vendor != 0
	narrowed := answering && e.takeRemoteECE(q, own.Vendor)
	if err := e.moveQP(q, abi.IBV_QPS_INIT, nil); err != nil {
		return err
	}
	// The driver settles the options in the next change of state.
	if narrowed {
		own.Options = q.queryECE().Options
	} else if answering {
		own.Options = 0
	}
	if own.Vendor != 0 {
		_ = e.id.use(func(id uintptr) error { return lib.setLocalECE.run(id, uintptr(unsafe.Pointer(&own))) })
	}
	return nil
}

// takeAnsweredECE precedes the start of a dialer's QP.
func (e *endpoint) takeAnsweredECE(q *queuePair) {
	if vendor := q.queryECE().Vendor; vendor != 0 {
		e.takeRemoteECE(q, vendor)
	}
}

// takeRemoteECE gives q the peer's options, or none if they are another vendor's.
func (e *endpoint) takeRemoteECE(q *queuePair, vendor uint32) bool {
	ece := e.remoteECE()
	if ece.Vendor != vendor {
		ece = abi.ECE{Vendor: vendor}
	}
	return q.callECE(&lib.setECE, &ece)
}

func (e *endpoint) remoteECE() (ece abi.ECE) {
	if e.id.use(func(id uintptr) error { return lib.getRemoteECE.run(id, uintptr(unsafe.Pointer(&ece))) }) != nil {
		return abi.ECE{}
	}
	return ece
}

// queryECE names no vendor if the driver or either library lacks ECE.
func (q *queuePair) queryECE() (ece abi.ECE) {
	if lib.queryECE.addr == 0 || lib.setECE.addr == 0 || lib.getRemoteECE.addr == 0 || lib.setLocalECE.addr == 0 ||
		!q.callECE(&lib.queryECE, &ece) {
		return abi.ECE{}
	}
	return ece
}

func (q *queuePair) callECE(f *function, ece *abi.ECE) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return !q.destroyed && int32(f.call(q.handle, uintptr(unsafe.Pointer(ece)))) == 0
}
