// Package failure decides which error a connection ends with.
//
// A device shows one failure as several symptoms, in no fixed order: an event, a
// failed request, flushed ones. The Of functions turn each into an error. A
// [Cause] keeps the one that says the most, and words it for each call as TCP
// would. The package is free of I/O, clocks and goroutines.
package failure

import (
	"errors"
	"net"
	"os"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
)

// A class is how much a symptom says.
type class uint8

const (
	none class = iota
	// flushed and qpError say only that the queue pair has failed.
	flushed
	qpError
	// peerLeft and closed are the ordinary ends, by the peer and by this end.
	peerLeft
	closed
	// failedRequest is a completion that says why, and fault is all the rest.
	failedRequest
	fault
)

// classOf looks at the outermost error: a wrapped symptom has been explained.
func classOf(err error) class {
	switch e := err.(type) { //nolint:errorlint // see above
	case nil:
		return none
	case *ibv.StatusError:
		if e.Status == ibv.StatusFlushed {
			return flushed
		}
		return failedRequest
	case *ibv.EventError:
		if e.Type == ibv.EventQPError {
			return qpError
		} else if e.Type == ibv.EventDisconnected && e.Cause == nil {
			return peerLeft
		}
	}
	if errors.Is(err, net.ErrClosed) {
		return closed
	}
	return fault
}

func (c class) vague() bool    { return c == flushed || c == qpError }
func (c class) ordinary() bool { return c == peerLeft || c == closed }

// Exact reports whether err is a symptom that says why the queue pair failed.
func Exact(err error) bool { return err != nil && !classOf(err).vague() }

// Ordinary reports whether err says only that one end or the other has left.
func Ordinary(err error) bool { return classOf(err).ordinary() }

// A Cause is why a connection has ended.
type Cause struct {
	attr *ibv.DeviceAttr
	err  error
	// settled says that err is final, and reported that Read or Write has returned it.
	settled, reported bool
}

// NewCause returns the cause, as yet none, for a connection on a device.
func NewCause(attr *ibv.DeviceAttr) Cause { return Cause{attr: attr} }

// Err is the best symptom so far, or nil.
func (c *Cause) Err() error { return c.err }

// Add keeps the first symptom, unless that was vague and this one is exact. Once
// the connection is set up, an ordinary end explains only what it can cause.
func (c *Cause) Add(symptom error, settingUp bool) {
	explains := classOf(c.err).vague() && Exact(symptom) && (settingUp || !Ordinary(symptom) || c.flushedByPeer())
	if !c.settled && (c.err == nil || explains) {
		c.err = symptom
	}
}

func (c *Cause) flushedByPeer() bool { return classOf(c.err) == flushed && c.attr.DisconnectFlushes }

// Settle makes the cause final. What the device knows to lie behind a symptom
// replaces it: the port that is down, or a failure of its own. Both may be zero.
func (c *Cause) Settle(downPort int, deviceFailure error) {
	class := classOf(c.err)
	switch request := class == flushed || class == failedRequest; {
	case deviceFailure != nil && (request || class == qpError):
		c.err = deviceFailure
	case downPort != 0 && request:
		c.err = &ibv.EventError{Event: ibv.Event{Type: ibv.EventPortDown, Port: downPort, Cause: c.err}}
	}
	c.settled = true
}

// WorthLogging reports whether the connection ended by a fault. A flush after
// the peer's FIN is how its closing shows on some devices.
func (c *Cause) WorthLogging(finReceived bool) bool {
	class := classOf(c.err)
	return !class.ordinary() && (class != flushed || !finReceived)
}

// ForRead returns the error of a Read.
func (c *Cause) ForRead() error { return c.report("read") }

// ForWrite returns the error of a Write.
func (c *Cause) ForWrite(finReceived bool) error {
	err := c.report("write")
	if finReceived && errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPROTO) {
		return os.NewSyscallError("write", syscall.EPIPE)
	}
	return err
}

// report gives exactly TCP's error for a peer that has only left, since programs
// take that apart by hand.
func (c *Cause) report(call string) error {
	c.reported = true
	if classOf(c.err) == peerLeft || c.flushedByPeer() {
		return os.NewSyscallError(call, syscall.ECONNRESET)
	}
	return c.err
}

// Reported reports whether the program has been told.
func (c *Cause) Reported() bool { return c.reported }

// ForClose returns the error of a Close that leaves bytes unconfirmed. gaveUp
// says that it has stopped waiting for them, and peerClosed that the peer has
// said that it closed. As on TCP, a peer that has left is no error of Close.
func (c *Cause) ForClose(gaveUp, peerClosed bool) error {
	switch {
	case gaveUp || errors.Is(c.err, syscall.ETIMEDOUT):
		return ErrUndelivered
	case classOf(c.err).vague() && !c.attr.DisconnectFlushes:
		return because(syscall.ECONNABORTED, c.err)
	case errors.Is(c.err, net.ErrClosed):
		return nil
	case errors.Is(c.err, syscall.ECONNRESET) && (peerClosed || !c.attr.HidesFailures):
		return nil
	}
	return c.err
}
