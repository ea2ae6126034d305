//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"syscall"
	"time"
)

// A lastWQESupport is whether a driver says when a failed QP is done with its SRQ.
type lastWQESupport uint8

const (
	// lastWQEUnknown is learnt from the device, as it may depend on the kernel.
	lastWQEUnknown lastWQESupport = iota
	lastWQEAlways
	// lastWQENotOnFlush may still send the event after a fault, which proves nothing.
	lastWQENotOnFlush
)

const (
	// lastWQEWait bounds the wait for an event that is expected.
	lastWQEWait = time.Second
	// lastWQEGrace stands in for one that is not. The move to the error state has
	// returned by then, so only a completion already on its way is outstanding.
	lastWQEGrace = 20 * time.Millisecond
)

func (q *queuePair) onLastWQE() {
	if d := q.device; d.traits.lastWQE != lastWQENotOnFlush {
		d.expectsLastWQE.Store(true)
	}
	q.lastWQEOnce.Do(func() { close(q.lastWQE) })
}

func (q *queuePair) Flush() error {
	d := q.device
	if err := q.fail(); err != nil {
		if errors.Is(err, syscall.EIO) || d.err() != nil {
			return nil //nolint:nilerr // A device that has gone completes nothing more.
		}
		return err
	}
	// On iWARP the kernel starts the QP, unseen from here.
	if q.shared && (q.started.Load() || d.iWARP) {
		q.awaitLastWQE()
	}
	return nil
}

func (q *queuePair) awaitLastWQE() {
	d := q.device
	wait, expected := lastWQEGrace, d.expectsLastWQE.Load()
	if expected {
		wait = lastWQEWait
	}
	select {
	case <-q.lastWQE:
	case <-d.dead:
	case <-time.After(wait):
		if expected {
			d.expectsLastWQE.Store(false)
		}
	}
}
