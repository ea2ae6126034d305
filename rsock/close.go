package rsock

import (
	"errors"
	"net"
	"os"
	"runtime"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// An ending is how far the outgoing stream has been shut.
type ending uint8

const (
	endNone ending = iota
	// endFin and endReset wait to post the last request: FIN, or a probe whose
	// completion shows that the data before it arrived.
	endFin
	endReset
	endPosted
)

// closing is the part of a stream that ends it in good order, under its lock.
type closing struct {
	ending ending
	// linger is as in SetLinger.
	linger int
	// finNumber is the place of sendLast's message among those sent, or zero.
	finNumber uint64
	// farewell is closed by the next event. It is made where sends complete early,
	// since a flush there could undo the disconnect.
	farewell chan struct{}
}

// Close frees blocked calls at once, then waits until the bytes that Write
// accepted have reached the peer, which takes about a round trip. If nothing
// moves for a second it returns, with an error if bytes are unconfirmed, and
// goes on trying in the background. It also reports a failure that left bytes
// unconfirmed, unless another call has, or it is known to be a reset by the peer.
//
// As on TCP, closing with bytes unread resets the peer, and a connection that
// the program drops is closed by the garbage collector.
func (c *Conn) Close() error {
	defer runtime.KeepAlive(c)
	c.poller.catchUp() // bytes that wait in the CQ are unread too
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	if !c.sendLoan.out && !c.recvLoan.out {
		c.cleanup.Stop()
	}
	if c.startClose(); c.linger == 0 || c.reported {
		return nil
	}
	if c.phase == phaseOpen {
		c.awaitDelivery()
	}
	// The peer's last word may be among the completions that the teardown takes in.
	for c.phase == phaseEnding && c.completesEarly() && c.deliveryError() != nil {
		c.wait(&c.closer)
	}
	return c.opError("close", c.deliveryError())
}

func (c *stream) startClose() {
	c.closed = true
	c.readDeadline.clear()
	c.writeDeadline.clear()
	c.wakeAll()

	// Bytes that a failed copy put back have been read.
	unread := !c.inbox.empty() && c.recvWindow.Unread() > 0
	for !c.inbox.empty() {
		c.freePiece(c.inbox.pop())
	}
	c.trimWindow()
	switch {
	case c.linger == 0:
		c.fail(errAborted)
	case c.ending != endNone:
	case unread:
		c.ending = endReset
	default:
		c.ending = endFin
	}
	if c.completesEarly() {
		c.flagsOwed |= wire.Closed
	}
	c.advance()
}

// reset closes a connection that the program never had.
func (c *stream) reset() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.linger = 0
	c.startClose()
}

// deliveryError says why bytes are unconfirmed when Close stops waiting. As on
// TCP, a peer that has left or reset is no error of Close.
func (c *stream) deliveryError() error {
	switch {
	case !c.unconfirmed():
		return nil
	case c.orphaned || errors.Is(c.cause, syscall.ETIMEDOUT):
		return errUndelivered
	case vague(c.cause) && !c.peerCanFlush():
		return &causedError{syscall.ECONNABORTED, c.cause}
	case errors.Is(c.cause, net.ErrClosed):
		return nil
	case errors.Is(c.cause, syscall.ECONNRESET) && (c.peerClosed || !c.completesEarly()):
		// On iWARP a failure looks the same, so there it takes the peer's word.
		return nil
	}
	return c.cause
}

// unconfirmed reports whether some data may not have arrived. An unsignaled send
// has no completion of its own, but the return of its credit says as much.
func (c *stream) unconfirmed() bool {
	return (c.dataInFlight > 0 || c.completesEarly()) && c.answered() < c.dataNumber
}

// answered is how many of the messages sent have had their credit back.
func (c *stream) answered() uint64 {
	held, _ := c.credits.Load()
	return c.messagesSent - uint64(c.peerCredits-held)
}

// completesEarly reports whether a send completes while its bytes may still be
// on this host, as on iWARP. Only the return of its credit then shows delivery.
func (c *stream) completesEarly() bool { return !c.device.attr.RetriesRNR }

func (c *stream) awaitDelivery() {
	// The completion is often there already, and then needs no timer.
	c.mu.Unlock()
	c.poller.tryPoll()
	c.mu.Lock()
	if c.phase != phaseOpen {
		return
	}
	c.startClosePatience()
	for c.phase == phaseOpen && !c.orphaned {
		c.wait(&c.closer)
	}
}

// advanceClose posts the last request, and disconnects a closed connection once
// that has completed.
func (c *stream) advanceClose() {
	switch {
	case c.phase != phaseOpen || c.slots.Low(0):
		return
	case c.ending == endFin && c.credits.Allows(credits.Fin):
		c.sendLast(wire.Fin)
	case c.ending == endReset && c.completesEarly() && c.unconfirmed():
		if c.credits.Allows(credits.Fin) {
			c.flagsOwed |= wire.Closed
			c.sendLast(wire.Update)
		}
	case c.ending == endReset:
		c.ending = endPosted
		c.sendProbe()
	}
	if c.closed && c.ending == endPosted && c.signaledInFlight == 0 && c.phase == phaseOpen {
		if c.completesEarly() {
			if c.answered() < c.finNumber {
				return
			}
			if c.flagsOwed&wire.Closed != 0 {
				// Nothing follows that needs a credit. If none is left, the peer owes enough to return them.
				if c.credits.Allows(credits.Fin) {
					c.sendControl(wire.Update, credits.Fin, true)
				}
				return
			}
			c.farewell = make(chan struct{})
		}
		c.fail(errAborted)
	}
}

// sendLast posts the message whose arrival shows that of all before it.
func (c *stream) sendLast(kind wire.Type) {
	c.ending = endPosted
	c.sendControl(kind, credits.Fin, true)
	c.finNumber = c.messagesSent
}

// CloseWrite ends the outgoing stream after the bytes already written.
func (c *Conn) CloseWrite() error {
	return c.shutdown(func() {
		if c.ending == endNone {
			c.ending = endFin
			c.advance()
			c.wake(&c.writer)
		}
	})
}

// CloseRead makes Read return io.EOF where it would have waited. As on Linux,
// the peer is not told, and what it sends can still be read.
func (c *Conn) CloseRead() error {
	return c.shutdown(func() {
		c.readClosed = true
		c.wake(&c.reader)
	})
}

func (c *Conn) shutdown(apply func()) error {
	defer runtime.KeepAlive(c)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return c.opError("close", net.ErrClosed)
	case c.phase == phaseEnded && !c.finReceived:
		return c.opError("close", os.NewSyscallError("shutdown", syscall.ENOTCONN))
	}
	apply()
	return nil
}

// SetLinger sets how Close treats bytes not yet delivered. Negative is the
// default. Zero drops them and resets the peer. A positive number is how many
// seconds in all Close waits for them.
func (c *Conn) SetLinger(sec int) error {
	return c.set(func() { c.linger = sec })
}
