package queuepair

import (
	"context"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/progress"
)

// transportRetries is the most that every device takes as finite.
const transportRetries = 6

// A SpentError is a failure of Create that has used up the endpoint's one QP.
type SpentError struct{ error }

func (e SpentError) Unwrap() error { return e.error }

// Create makes the QP of endpoint, with its receives posted. mu is the owner's
// lock, which the caller does not hold. It goes on to Connect or Accept, and in
// any case to EndSetup. After an error the endpoint is still the caller's.
func (q *QueuePair) Create(ctx context.Context, devices *Devices, endpoint ibv.Endpoint, mu *progress.Mutex, owner Owner) error {
	d, err := devices.acquire(ctx, endpoint.Device())
	if err != nil {
		return failure.OfSetup(err)
	}
	q.mu, q.owner, q.endpoint, q.device = mu, owner, endpoint, d
	q.serial, q.port = devices.serial.Add(1), endpoint.Port()
	q.cause, q.cancelSetup = failure.NewCause(&d.attr), func() {}

	if err := d.admit(q, endpoint.RemoteAddr().Addr()); err != nil {
		devices.release(d)
		return failure.OfSetup(err)
	}
	if err := q.createQP(); err != nil {
		mu.Lock()
		if q.state = Ended; q.qp != nil {
			err = SpentError{err}
		}
		mu.Unlock()
		q.closeQP()
		q.leaveDevice()
		return failure.OfSetup(err)
	}
	return nil
}

func (q *QueuePair) createQP() error {
	d, r := q.device, &q.reserved
	cfg := ibv.QPConfig{
		CQ: q.cq.cq, SRQ: r.receives.SRQ, SendDepth: r.sends.Depth, RecvDepth: r.receives.RecvDepth,
		Inline: r.sends.Inline, OnEvent: q.onEvent,
	}
	if d.attr.CopiesOnPost {
		cfg.MaxSGE = 2
	}
	qp, err := q.endpoint.CreateQP(d.pd, cfg)
	if err != nil {
		return err
	}
	var receives buffers.ReceiveQueue
	if err = q.sends.open(qp, r.sends, &d.pools.Slabs); err == nil {
		receives, err = d.pools.Receives.Open(qp, r.receives, &q.cq.batch, q.reviewShare)
	}

	q.mu.Lock()
	defer q.mu.Unlock()
	if q.qp, q.num, q.receives = qp, qp.Num(), receives; err != nil {
		return err
	}
	q.cq.Register(q.num, q)
	return q.postReceives()
}

func (q *QueuePair) connParams(privateData []byte) ibv.ConnParams {
	params := ibv.ConnParams{PrivateData: privateData, Retry: transportRetries, RNRRetry: q.reserved.receives.RNRRetry, OnEvent: q.onEvent}
	if q.SendsMayWait() {
		params.RNRDelay = q.device.size.RNRDelayAmong(q.receives.Unbacked())
	}
	return params
}

// Connect sends a request and returns the private data of the answer. A failure
// of the queue pair ends the wait. Call it without the lock.
func (q *QueuePair) Connect(ctx context.Context, privateData []byte) ([]byte, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	q.mu.Lock()
	if q.cancelSetup = cancel; failure.Exact(q.cause.Err()) {
		cancel()
	}
	q.mu.Unlock()
	reply, err := q.endpoint.Connect(ctx, q.connParams(privateData))
	return reply, failure.OfSetup(err)
}

// Accept answers the endpoint's request. Call it without the lock.
func (q *QueuePair) Accept(privateData []byte) error {
	return q.endpoint.Accept(q.connParams(privateData))
}

// Establish lets the queue pair send, unless it has failed. The time for it is
// once Connect has returned or, after Accept, once a message has come. It may change the share.
func (q *QueuePair) Establish() (open bool) {
	if q.state == Connecting {
		q.state = Open
		q.receives.Review() // it has missed those that came meanwhile
	}
	return q.state == Open
}

// EndSetup lets the teardown run, and fails the queue pair if err is set. It
// returns why it has failed, if it has. Call it without the lock.
func (q *QueuePair) EndSetup(err error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err != nil {
		q.Fail(err)
	}
	q.cancelSetup = nil
	if q.state == Draining {
		go q.tearDown()
	}
	return q.cause.Err()
}
