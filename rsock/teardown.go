package rsock

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/logging"
)

// onEvent hears the connection manager and the QP.
func (c *stream) onEvent(e ibv.Event) {
	if e.Type != ibv.EventEstablished {
		go c.abort(c.device.explain(e))
	}
}

func (c *stream) abort(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.farewell != nil {
		close(c.farewell)
		c.farewell = nil
	}
	c.fail(cause)
}

// completionFailed counts as flushed what fails only because the connection
// has ended, so that the other statuses always mean a fault.
func (c *stream) completionFailed(wc *ibv.Completion) {
	counted := wc.Status
	if ordinary(c.cause) {
		counted = ibv.StatusFlushed
	}
	switch {
	case wc.Status == ibv.StatusFlushed && c.cause != nil:
	case wc.Status == ibv.StatusLocalLength && wc.ID&sendBit == 0:
		c.fail(&ProtocolError{errors.Join(errors.New("message longer than the segment size"), wc.Err())})
	case wc.Status == ibv.StatusRetryExceeded && c.device.attr.NoticesPeerDeath,
		wc.Status == ibv.StatusLocalQPOperation && wc.ID&sendBit != 0 && c.completesEarly():
		// The first device does not time out: it knows that the peer's QP is gone.
		// The second is siw, which reports a broken TCP connection so.
		counted = ibv.StatusFlushed
		c.fail(&ibv.EventError{Event: ibv.Event{Type: ibv.EventDisconnected, Status: int(wc.Status)}})
	default:
		c.fail(wc.Err())
	}
	c.device.counts.countFailure(counted)
}

// report returns the error of a call on a connection that has ended. A peer that
// has only left gives exactly TCP's, since programs take that apart by hand.
func (c *stream) report(call string) error {
	c.reported = true
	if disconnected(c.cause) || flushed(c.cause) && c.peerCanFlush() {
		return os.NewSyscallError(call, syscall.ECONNRESET)
	}
	return c.cause
}

// postFailed ends a connection whose request was refused. Some devices refuse
// where others would flush, and an event then says why.
func (c *stream) postFailed(err error) {
	if !flushed(err) {
		err = &causedError{syscall.ECONNABORTED, err}
	}
	c.fail(err)
}

// fail stops the connection from posting and starts its teardown. Callers see
// the cause only once every byte that arrived is theirs to read.
func (c *stream) fail(cause error) {
	settingUp := c.cancelSetup != nil
	if c.phase == phaseEnding && vague(c.cause) && !vague(cause) &&
		(settingUp || !ordinary(cause) || flushed(c.cause) && c.peerCanFlush()) {
		c.cause = cause
	}
	// A set-up outlasts a vague cause, to hear the reason: on iWARP a refusal
	// flushes the receives, and that can be seen first.
	if settingUp && !vague(cause) {
		c.cancelSetup()
	}
	if c.phase >= phaseEnding {
		return
	}
	c.phase, c.cause = phaseEnding, cause
	c.phaseDeadline.clear()
	c.keepAlive.stop()
	c.wake(&c.closer)
	if !settingUp {
		go c.tearDown()
	}
}

// peerCanFlush reports whether the peer's leaving can end the QP ahead of its
// event. On InfiniBand and RoCE only a failure does.
func (c *stream) peerCanFlush() bool { return c.completesEarly() || c.device.attr.NoticesPeerDeath }

// vague reports whether err says only that the QP failed, and not why.
func vague(err error) bool {
	e, ok := err.(*ibv.EventError) //nolint:errorlint // a wrapped one has been explained
	return flushed(err) || ok && e.Type == ibv.EventQPError
}

func flushed(err error) bool {
	e, ok := err.(*ibv.StatusError) //nolint:errorlint // as in vague
	return ok && e.Status == ibv.StatusFlushed
}

// tearDown gives back all that the connection holds of its device, without
// waiting for Close. Errors are dropped: nothing is left to do about them.
func (c *stream) tearDown() {
	c.disconnect()
	_ = c.qp.Flush()
	c.poller.catchUp()

	c.mu.Lock()
	c.phase, c.deaf = phaseEnded, true
	c.cause = c.device.blame(c.cause, c.port)
	cause, established := c.cause, c.maxPayload > 0
	// On iWARP a peer that closes flushes the QP, often ahead of the event.
	peerClosed := c.finReceived && flushed(cause)
	if c.listener != nil {
		c.listener.leaveBacklog(c)
		c.listener = nil
	}
	c.setDepending(false)
	c.wakeAll()
	c.mu.Unlock()

	c.closeQP()
	_ = c.endpoint.Close()
	c.leaveDevice()
	if established && !peerClosed && !ordinary(cause) {
		logging.Logger().Warn("connection failed", "transport", c.device.network(), "device", c.device.attr.Name,
			"local", c.names.Load().local.String(), "remote", c.names.Load().remote.String(), "error", cause.Error())
	}
}

// ordinary reports whether err says only that one end or the other has left.
func ordinary(err error) bool { return errors.Is(err, net.ErrClosed) || disconnected(err) }

func disconnected(err error) bool {
	e, ok := err.(*ibv.EventError) //nolint:errorlint // as in vague
	return ok && e.Type == ibv.EventDisconnected && e.Cause == nil
}

func (c *stream) closeQP() {
	c.querying.Lock()
	c.mu.Lock()
	qp := c.qp
	c.qp = nil
	c.mu.Unlock()
	c.querying.Unlock()
	if qp != nil {
		c.poller.unregister(c)
		_ = qp.Close()
		// Some devices keep a closed QP's completions, which would overrun the
		// CQ once their entries are reserved for another.
		c.poller.catchUp()
	}
}

// leaveDevice returns the connection's buffers, which the QP no longer has.
func (c *stream) leaveDevice() {
	d := c.device
	c.mu.Lock()
	for slot, ok := c.slots.Free(); ok; slot, ok = c.slots.Free() {
		if slot.buffer != nil {
			d.sends.release(slot.buffer)
		}
	}
	if c.staged != nil {
		d.sends.release(c.staged)
		c.staged = nil
	}
	for b, ok := c.posted.Free(); ok; b, ok = c.posted.Free() {
		d.receives.put(b)
		d.sweeper.start()
	}
	c.spill()
	c.trimWindow()
	c.short.close(d)
	if c.window.timer != nil {
		c.window.timer.Stop()
	}
	if c.stalled {
		d.countStalled(c.peerHost, -1)
	}
	counts := c.counts
	c.mu.Unlock()

	d.dismiss(c, counts)
	d.stack.release(d)
}

// disconnect waits for the peer's answer where a flush could undo the close.
func (c *stream) disconnect() {
	c.mu.Lock()
	farewell := c.farewell
	c.mu.Unlock()
	if c.endpoint.Disconnect() != nil || farewell == nil {
		return
	}
	limit := time.NewTimer(orphanPatience)
	defer limit.Stop()
	select {
	case <-farewell:
	case <-limit.C:
	}
}
