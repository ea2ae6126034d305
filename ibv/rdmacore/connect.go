//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// beginHandshake checks the terms, moves between the stages and returns the terms in C.
func (e *endpoint) beginHandshake(from, to stage, params ibv.ConnParams) (*queuePair, *abi.ConnParam, error) {
	if err := check.ConnParams(params); err != nil {
		return nil, nil, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	// Under the lock, so that the device's end is either seen here or reported.
	if err := e.device.err(); err != nil {
		return nil, nil, err
	}
	if e.qp == nil {
		return nil, nil, invalid("the endpoint has no QP")
	}
	if e.stage != from {
		return nil, nil, invalid("the endpoint has been used already, or is the other end")
	}
	e.stage, e.onEvent = to, params.OnEvent
	// iWARP may open with a READ of its own, so the depths are at least 1.
	terms := &abi.ConnParam{
		ResponderDepth: min(max(1, params.ResponderDepth), uint8(e.device.attr.MaxResponderDepth)),
		InitiatorDepth: min(max(1, params.InitiatorDepth), uint8(e.device.attr.MaxInitiatorDepth)),
		FlowControl:    1, Retry: params.Retry, RNRRetry: params.RNRRetry, QP: e.qp.num,
	}
	if len(params.PrivateData) > 0 {
		// A copy, since a cancelled Connect may leave its call behind.
		terms.Data, terms.DataLen = &bytes.Clone(params.PrivateData)[0], uint8(len(params.PrivateData))
	}
	if e.qp.shared {
		terms.SRQ = 1
	}
	return e.qp, terms, nil
}

// moveQP takes q to a state with the attributes that the connection manager has
// worked out, after adjust, if any, has had its say.
func (e *endpoint) moveQP(q *queuePair, state int32, adjust func(*abi.QPAttr)) error {
	attr, mask := abi.QPAttr{State: state}, int32(0)
	if err := e.id.use(func(id uintptr) error {
		return lib.initQPAttr.run(id, uintptr(unsafe.Pointer(&attr)), uintptr(unsafe.Pointer(&mask)))
	}); err != nil {
		return err
	}
	if adjust != nil {
		adjust(&attr)
	}
	return q.modify(&attr, mask)
}

// startQP takes q to RTS. It passes through INIT again, because only now are the
// peer's rights known. They always include WRITE, which a probe needs.
func (e *endpoint) startQP(q *queuePair, params ibv.ConnParams, accepted *abi.ConnParam) error {
	adjust := func(attr *abi.QPAttr) {
		attr.RNRTimer = rnrDelayCode(params.RNRDelay)
		if e.path.AckTimeout > 0 {
			attr.AckTimeout = ackTimeoutCode(e.path.AckTimeout)
		}
		if accepted == nil {
			return
		}
		attr.ResponderDepth, attr.InitiatorDepth = accepted.ResponderDepth, accepted.InitiatorDepth
		if e.path.TrafficClass != 0 {
			attr.Path.TrafficClass = e.path.TrafficClass
		}
	}
	for _, state := range []int32{abi.IBV_QPS_INIT, abi.IBV_QPS_RTR, abi.IBV_QPS_RTS} {
		if err := e.moveQP(q, state, adjust); err != nil {
			return err
		}
	}
	return nil
}

// setupError explains a step that failed. Mostly the peer has withdrawn, which
// the kernel reports as EINVAL, so the result matches ECONNRESET.
func (e *endpoint) setupError(err error) error {
	if dead := e.device.err(); dead != nil {
		return dead
	}
	return &ibv.EventError{Event: ibv.Event{Type: ibv.EventConnectError, Cause: err}}
}

func (e *endpoint) Accept(params ibv.ConnParams) error {
	q, terms, err := e.beginHandshake(stageRequested, stageConnected, params)
	if err != nil {
		return err
	}
	if !e.device.iWARP {
		// The dialer takes these as they come, so they must not pass its offer.
		terms.ResponderDepth = min(terms.ResponderDepth, e.request.responderDepth)
		terms.InitiatorDepth = min(terms.InitiatorDepth, e.request.initiatorDepth)
	}
	if err = e.startQP(q, params, terms); err == nil {
		err = e.id.use(func(id uintptr) error { return lib.accept.run(id, uintptr(unsafe.Pointer(terms))) })
	}
	if err != nil {
		e.advance(stageConnected, stageRequested) // Close rejects it.
		return e.setupError(err)
	}
	return nil
}

func (e *endpoint) Connect(ctx context.Context, params ibv.ConnParams) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	q, terms, err := e.beginHandshake(stageResolved, stageConnecting, params)
	if err != nil {
		return nil, err
	}
	// Software iWARP makes its TCP connection inside the call.
	failed := e.id.useInBackground(func(id uintptr) error {
		if !e.advance(stageConnecting, stageConnecting) {
			return nil // Given up already, and the QP's number may be another's.
		}
		return lib.connect.run(id, uintptr(unsafe.Pointer(terms)))
	})
	select {
	case answer := <-e.answer:
		if err = e.complete(q, params, answer); err == nil {
			return answer.data, nil
		}
	case err = <-failed:
		if errors.Is(err, syscall.ECONNREFUSED) {
			err = &ibv.RejectError{}
		}
	case <-e.device.dead:
		err = e.device.err()
	case <-ctx.Done():
		err = ctx.Err()
	}
	e.end()
	return nil, err
}

// complete acts on the answer to a request.
func (e *endpoint) complete(q *queuePair, params ibv.ConnParams, answer cmEvent) error {
	switch answer.kind {
	case abi.RDMA_CM_EVENT_ESTABLISHED:
	case abi.RDMA_CM_EVENT_CONNECT_RESPONSE:
		e.takeAnsweredECE(q)
		err := e.startQP(q, params, nil)
		if err == nil {
			err = e.id.use(func(id uintptr) error { return lib.establish.run(id) })
		}
		if err != nil {
			return e.setupError(err)
		}
	case abi.RDMA_CM_EVENT_REJECTED:
		return answer.rejection()
	default:
		return &ibv.EventError{Event: answer.toIBV()}
	}
	// An end that came while connecting was reported to nobody.
	return e.device.err()
}

// InfiniBand's reasons for a rejection. iWARP gives a negated errno instead.
const rejectNoListener, rejectStale, rejectByProgram = 8, 10, 28

// rejection names a reason other than the two that TCP has too.
func (event cmEvent) rejection() error {
	err := &ibv.RejectError{PrivateData: event.data}
	switch {
	case event.status <= 0, event.status == rejectNoListener, event.status == rejectByProgram:
		return err
	case event.status == rejectStale:
		return fmt.Errorf("%w (the peer still has an old connection with this QP number: dial again)", err)
	}
	return fmt.Errorf("%w (InfiniBand reject reason %d)", err, event.status)
}
