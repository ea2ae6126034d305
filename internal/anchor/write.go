package anchor

import (
	"errors"
	"net"
	"os"
	"syscall"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

// maxAnchorWrite bounds the time for which one system call holds the lock.
const maxAnchorWrite = 256 << 10

const errFault = syscall.EFAULT

// write is Write for a caller that holds c.writers.
func (c *Conn) write(p []byte) (n int, err error) {
	if c.direct != nil {
		if n, err = c.direct.WriteTied(p); err == nil {
			return n, nil
		}
	}
	return c.writeByRules(p, n, err)
}

// writeByRules goes on with a Write of which the path has taken n bytes, and
// then failed with err, if it was tried.
func (c *Conn) writeByRules(p []byte, n int, err error) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// unconfirmed says that the path has bytes of this call, and has not said that they are safe.
	unconfirmed := n > 0
	// anchorTookLast says that the last step has given the anchor the last byte. No deadline undoes that.
	anchorTookLast := false
	for err == nil || errors.Is(err, stream.ErrDiverted) {
		if err = c.writeError(); err != nil && (!anchorTookLast || !errors.Is(err, os.ErrDeadlineExceeded)) {
			break
		}
		err, anchorTookLast = nil, false
		unconfirmed = unconfirmed && c.out.Unsettled()
		var taken int
		switch step := c.steps(n < len(p) || unconfirmed); {
		case c.out.Broken():
		case step == rules.WritePath && c.path.Open():
			taken, err = c.writePath(p[n:])
			if unconfirmed = err != nil && (unconfirmed || taken > 0); err == nil {
				c.liftGuard()
				return len(p), nil
			}
		case step == rules.WritePath:
			c.awaitPath()
		case n == len(p) && n > 0 && c.local && c.out.Unsettled() && c.out.Logged() == 0:
			unconfirmed = true // they have been sent again
		case n == len(p) && (c.out.Unsent() == 0 || n == 0):
			c.steps(false)
			return n, nil
		case step == rules.WriteAnchor:
			taken, err = c.writeAnchor(p[n:])
			anchorTookLast = taken > 0 && n+taken == len(p)
		case step == rules.ProposeCut:
			taken, err = c.writeFirstOnPath(p[n:])
			unconfirmed = taken > 0
		default:
			c.wait(c.writable, c.options.writeDeadline)
		}
		n += taken
	}
	c.out.Interrupted()
	c.settle()
	c.steps(false)
	return n, err
}

func (c *Conn) writeError() error {
	switch {
	case c.closing.closed:
		return net.ErrClosed
	case expired(c.options.writeDeadline):
		return os.ErrDeadlineExceeded
	case c.out.Ended():
		return syscallError("write", syscall.EPIPE)
	case c.out.Broken():
		return c.brokenError("write")
	}
	return nil
}

func (c *Conn) writePath(p []byte) (int, error) {
	c.out.OpenedPath()
	c.keepTicking()
	c.direct = c.path
	c.mu.Unlock()
	defer c.mu.Lock()
	return c.direct.WriteTied(p)
}

// liftGuard follows a Write to the path. Within a host its bytes are then safe,
// and so are any that were sent again before them: an exit must not reset.
func (c *Conn) liftGuard() {
	if c.local && c.out.Guarded() {
		c.settle()
		c.steps(false)
	}
}

func (c *Conn) writeAnchor(p []byte) (int, error) {
	p = p[:min(len(p), maxAnchorWrite)]
	n, ok, err := c.writeData(p)
	if c.out.Keeps() {
		c.out.log.Write(p[:n])
	}
	c.out.WroteAnchor(n)
	if c.wroteAnchor(n); !ok {
		c.keepTicking()
		c.wait(c.writable, c.options.writeDeadline)
	} else if n == maxAnchorWrite {
		c.mu.Unlock() // the reader's turn
		c.mu.Lock()   //nolint:staticcheck // see above
	}
	return n, err
}

// writeFirstOnPath sends a cut, whose marker depends on a byte that must not change or fault.
func (c *Conn) writeFirstOnPath(p []byte) (int, error) {
	scratch := buffers.GetBlock(len(p))
	defer scratch.Free()
	n, ok := guarded.Copy(scratch.Bytes, p)
	if !ok {
		return 0, syscallError("write", errFault)
	}
	if n = c.proposeCut(scratch.Bytes[:n]); n == 0 {
		c.awaitPath()
	}
	return n, nil
}

// awaitPath waits for a path that has taken nothing of a Write. It may never say
// why, so only a tick is sure to end the wait.
func (c *Conn) awaitPath() {
	c.out.stuck = true
	c.keepTicking()
	c.wait(c.writable, c.options.writeDeadline)
}
