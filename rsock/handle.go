package rsock

import (
	"runtime"
	"weak"

	"github.com/rsock-go/rnet/internal/leaf/bubble"
)

// handOver makes the Conn that the program holds. Its methods keep it reachable
// until they return.
func (c *stream) handOver() *Conn {
	conn := &Conn{c}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handle = weak.Make(conn)
	// Cleanups run outside every bubble, and must not touch a bubble's timers.
	if !bubble.Inside() {
		c.cleanup = runtime.AddCleanup(conn, (*stream).abandon, c)
	}
	return conn
}

// view returns the program's Conn, or else one that does not own the stream.
func (c *stream) view() *Conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	if conn := c.handle.Value(); conn != nil {
		return conn
	}
	return &Conn{c}
}

// abandon does what the program no longer can: it ends the loans, and closes
// the connection without waiting.
func (c *stream) abandon() {
	c.poller.catchUp()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.recvLoan.out {
		c.putBack(c.recvLoan.end(), 0)
	}
	if c.sendLoan.out {
		c.freeSendLoan(c.sendLoan.end())
	}
	if c.closed {
		return
	}
	if c.startClose(); c.phase == phaseOpen {
		c.orphan()
	}
}
