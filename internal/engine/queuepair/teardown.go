package queuepair

import (
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/failure"
)

// disconnectTimeout bounds the wait for the answer to a disconnect.
const disconnectTimeout = 30 * time.Second

// Fail stops the posting and starts the teardown. It may be called again, with
// further symptoms.
func (q *QueuePair) Fail(symptom error) {
	settingUp := q.cancelSetup != nil
	q.cause.Add(symptom, settingUp)
	// A set-up outlasts a vague symptom, to hear the reason: on iWARP a refusal
	// flushes the receives, and that can be seen first.
	if settingUp && failure.Exact(symptom) {
		q.cancelSetup()
	}
	if q.state >= Draining {
		return
	}
	q.state = Draining
	q.owner.OnDraining()
	if !settingUp {
		go q.tearDown()
	}
}

// Close ends a connection whose last send has completed.
func (q *QueuePair) Close() {
	if q.device.attr.CompletesEarly {
		// The disconnect may still be on this host, where a flush could undo it.
		q.disconnected = make(chan struct{})
	}
	q.Fail(failure.ErrClosed)
}

// onEvent hears the connection manager and the QP.
func (q *QueuePair) onEvent(e ibv.Event) {
	if e.Type != ibv.EventEstablished {
		go q.abort(failure.OfEvent(&q.device.attr, e))
	}
}

// abort is Fail for an event, without the lock.
func (q *QueuePair) abort(symptom error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.disconnected != nil {
		close(q.disconnected)
		q.disconnected = nil
	}
	q.Fail(symptom)
}

// tearDown gives back all that the queue pair holds of its device. Errors are
// dropped: nothing is left to do about them.
func (q *QueuePair) tearDown() {
	q.disconnect()
	_ = q.qp.Flush()
	q.cq.catchUp()

	q.mu.Lock()
	q.state, q.discarding = Ended, true
	q.cause.Settle(q.device.faults(q.port))
	q.SetUrgent(false)
	q.owner.OnEnded()
	q.mu.Unlock()

	q.closeQP()
	_ = q.endpoint.Close()
	q.leaveDevice()
	q.owner.OnReleased()
}

func (q *QueuePair) disconnect() {
	q.mu.Lock()
	answered := q.disconnected
	q.mu.Unlock()
	if q.endpoint.Disconnect() == nil && answered != nil {
		select {
		case <-answered:
		case <-time.After(disconnectTimeout):
		}
	}
}

func (q *QueuePair) closeQP() {
	q.querying.Lock()
	q.mu.Lock()
	qp := q.qp
	q.qp = nil
	q.mu.Unlock()
	q.querying.Unlock()
	if qp != nil {
		q.cq.Unregister(q.num)
		_ = qp.Close()
		// Some devices keep a closed QP's completions, which would overrun the
		// CQ once their entries are reserved for another.
		q.cq.catchUp()
	}
}

// leaveDevice returns the buffers, which the QP no longer has, and the reservation.
func (q *QueuePair) leaveDevice() {
	d := q.device
	q.mu.Lock()
	q.sends.close(d.pools)
	if q.receives != nil {
		q.receives.Close()
	}
	if q.stalled {
		d.countStalled(q.reserved.peerHost, -1)
	}
	counts := q.Counts
	q.mu.Unlock()

	d.dismiss(q, counts)
	d.devices.release(d)
}
