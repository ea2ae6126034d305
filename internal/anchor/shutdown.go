package anchor

import (
	"errors"
	"net"
	"syscall"
)

func (c *Conn) closeWrite() error {
	return c.shutdown(func() {
		if c.out.End(); c.path != nil {
			c.path.Divert()
		}
		c.advance()
	})
}

func (c *Conn) closeRead() error {
	return c.shutdown(func() {
		c.closing.readClosed = true
		c.wakeReader()
	})
}

func (c *Conn) shutdown(apply func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.closed {
		return net.ErrClosed
	}
	// A reset that only answers our duplicates follows the peer's FIN.
	if c.checkPath(); c.out.Broken() && !c.anchor.finished && !c.health.peerClosed && !errors.Is(c.brokenError("shutdown"), syscall.EPIPE) {
		return syscallError("shutdown", syscall.ENOTCONN)
	}
	apply()
	return nil
}
