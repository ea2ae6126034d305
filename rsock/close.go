package rsock

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

const (
	// closePatience is how long Close waits without a sign of progress.
	closePatience = time.Second
	// orphanPatience is how long the connection then goes on trying alone.
	orphanPatience = 30 * time.Second
	// patienceChecks is how many looks make up either wait. A pause of this whole
	// process, in which no progress could be seen, then uses up only one.
	patienceChecks = 4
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
	// phaseDeadline bounds the handshake, and later the wait of Close.
	phaseDeadline deadline
	// stillChecks counts the looks since the last sign of delivery.
	stillChecks int
	// orphaned says that Close has stopped waiting.
	orphaned bool
	// finNumber is FIN's place among the messages sent, or zero.
	finNumber uint64
	// farewell is closed by the next event. It is made where sends complete early,
	// since a flush there could undo the disconnect.
	farewell chan struct{}
}

// Close frees blocked calls at once, then waits until the bytes that Write
// accepted have reached the peer, which takes about a round trip. If nothing
// moves for a second it returns, with an error if bytes are unconfirmed, and
// goes on trying in the background. It also reports a failure that ends the wait
// with bytes unconfirmed, unless that is a reset by the peer.
//
// As on TCP, closing with bytes unread resets the peer.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("close", net.ErrClosed)
	}
	c.closed = true
	c.readDeadline.clear()
	c.writeDeadline.clear()
	c.wakeAll()

	unread := !c.inbox.empty()
	for !c.inbox.empty() {
		c.freePiece(c.inbox.pop())
	}
	switch {
	case c.linger == 0:
		c.fail(errAborted)
		return nil
	case c.ending != endNone:
	case unread:
		c.ending = endReset
	default:
		c.ending = endFin
	}
	if c.phase != phaseOpen {
		return nil
	}
	if c.advance(); c.phase == phaseOpen {
		c.awaitDelivery()
	}
	return c.opError("close", c.deliveryError())
}

// reset closes a connection that the program never had.
func (c *stream) reset() {
	conn := Conn{c}
	_ = conn.SetLinger(0)
	_ = conn.Close()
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
	case ordinary(c.cause) || errors.Is(c.cause, syscall.ECONNRESET):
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
	patience := c.patience()
	if c.linger > 0 {
		patience = time.Duration(min(c.linger, 1<<30)) * time.Second
	}
	c.stillChecks = 0
	c.phaseDeadline.set(time.Now().Add(patience), c)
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
		c.ending = endPosted
		c.sendControl(wire.Fin, credits.Fin, true)
		c.finNumber = c.messagesSent
	case c.ending == endReset:
		c.ending = endPosted
		c.sendProbe()
	}
	if c.closed && c.ending == endPosted && c.signaledInFlight == 0 && c.phase == phaseOpen {
		if c.completesEarly() {
			if c.answered() < c.finNumber {
				return
			}
			c.farewell = make(chan struct{})
		}
		c.fail(errAborted)
	}
}

func (c *stream) phaseTimedOut() {
	switch {
	case c.phase == phaseAccepting:
		c.fail(&ProtocolError{errors.New("the dialer never finished the handshake")})
	case c.phase != phaseOpen:
	case c.stillChecks < patienceChecks-1 && (c.linger < 0 || c.orphaned):
		c.stillChecks++
		c.phaseDeadline.set(time.Now().Add(c.patience()), c)
	case c.orphaned:
		c.fail(errAborted)
	default:
		c.orphaned, c.stillChecks = true, 0
		c.phaseDeadline.set(time.Now().Add(c.patience()), c)
		c.wake(&c.closer)
	}
}

// patience is the time until the next look.
func (c *stream) patience() time.Duration {
	if c.orphaned {
		return orphanPatience / patienceChecks
	}
	return closePatience / patienceChecks
}

// noteDelivery renews the patience of Close. Only data's own progress may, so
// that neither a peer's updates nor this end's probes hold a closed connection open.
func (c *stream) noteDelivery() { c.stillChecks = -1 }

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

func (c *stream) shutdown(apply func()) error {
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
