package anchor

import (
	"errors"
	"net"
	"os"
	"time"
)

// rawWrite is RawConn.Write. f gets the anchor while the stream is plain there, and else a stand-in.
func (c *Conn) rawWrite(f func(fd uintptr) bool) error {
	c.writers.Lock()
	defer c.writers.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		c.steps(false)
		var done bool
		err := c.writeError()
		// The socket itself tells f of an end or a reset, as on TCP.
		ended := err != nil && !errors.Is(err, net.ErrClosed) && !errors.Is(err, os.ErrDeadlineExceeded)
		switch {
		case err == nil && c.out.Plain() && !c.anchor.failed, ended && c.out.Plain() && !c.anchor.closed:
			if done, err = c.writeOnAnchor(f); !done && err == nil {
				c.wait(c.writable, c.options.writeDeadline)
			}
		case err != nil:
		case c.out.Unsent() > 0:
			c.wait(c.writable, c.options.writeDeadline)
		default:
			done, err = c.writeOnStandIn(f)
		}
		if done || err != nil {
			return err
		}
	}
}

func (c *Conn) writeOnAnchor(f func(fd uintptr) bool) (done bool, err error) {
	c.expose()
	c.exposure.rawWritten, c.exposure.writing, c.exposure.fresh = true, true, false
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		asked := c.notes.putOff
		if c.exposure.writing, c.notes.putOff = false, (note{}); asked.kind != 0 && !c.closing.done {
			c.hold(asked)
			c.advance()
		}
	}()
	err = c.socket.Control(func(fd uintptr) { done = f(fd) })
	return done, err
}

// writeOnStandIn returns once the connection has taken what f wrote. It releases c.mu meanwhile.
func (c *Conn) writeOnStandIn(f func(fd uintptr) bool) (done bool, err error) {
	standIn, err := takeStandIn(&c.writeStandIn)
	if err != nil {
		return false, err
	}
	var rest []byte
	var wrote bool
	forward := func(written []byte) {
		if rest = append(rest, written...); err == nil && len(rest) > 0 {
			var n int
			n, err = c.write(rest)
			rest, wrote = rest[n:], true
		}
	}
	func() {
		c.mu.Unlock()
		defer func() {
			forward(standIn.written())
			c.mu.Lock()
			c.keepStandIn(&c.writeStandIn, standIn)
		}()
		defer pump(func() {
			if err == nil {
				forward(standIn.written())
			} else {
				standIn.refuseWrites()
			}
		})()
		done = f(uintptr(standIn.outer))
	}()
	if errors.Is(err, net.ErrClosed) || errors.Is(err, os.ErrDeadlineExceeded) {
		if c.owe(rest); done {
			err = nil
		}
	} else if err == nil && !done && !wrote { // it asks to wait, for room that is there
		c.wait(c.writable, time.Now().Add(pumpPeriod))
	}
	return done, err
}

// owe accepts bytes at once, since the program has been told that they are written.
func (c *Conn) owe(p []byte) {
	if len(p) == 0 || c.out.Ended() {
		return
	}
	if c.out.OnPath() {
		c.recall()
	}
	c.out.log.Write(p)
	c.out.Accept(len(p))
	c.steps(false)
}
