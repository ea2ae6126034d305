package anchor

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
	"github.com/rsock-go/rnet/internal/leaf/loan"
)

// readByRules is Read where the path that last served has not. The caller holds c.readers.
func (c *Conn) readByRules(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(p) == 0 && !c.closing.closed {
		return 0, nil
	}
	for {
		from, err := c.awaitSource(len(p), c.findSource)
		if err != nil {
			return 0, err
		}
		if from.path == nil {
			n, ok := guarded.Copy(p, from.data)
			if !ok {
				return 0, syscallError("read", errFault)
			}
			c.took(n)
			return n, nil
		}
		c.mu.Unlock()
		n, err := from.path.ReadTied(p)
		c.mu.Lock()
		if c.in.TookPath(n); !errors.Is(err, stream.ErrDiverted) {
			return n, err
		}
	}
}

// readError returns nil if a read may go on. It may release both locks meanwhile.
func (c *Conn) readError() error {
	c.standAside()
	c.exposure.fresh = false
	switch {
	case c.closing.closed:
		return net.ErrClosed
	case expired(c.options.readDeadline):
		return os.ErrDeadlineExceeded
	case c.in.lent.Standing() != 0:
		return loan.ErrBorrowed
	}
	return nil
}

// awaitSource waits until find has a source that is ready, for want bytes or else for
// any number. A path then takes the next calls too.
func (c *Conn) awaitSource(want int, find func() (source, error)) (source, error) {
	for {
		if err := c.readError(); err != nil {
			return source{}, err
		}
		c.in.want = want
		c.anchor.readable = c.anchor.readable || !c.in.waited // its event may be on its way
		from, err := find()
		c.in.want = 0
		switch {
		case err != nil:
			return from, err
		case from.ready && from.path != nil:
			// The path does not know what else would end a wait.
			if anchor := c.anchorFront(); anchor == rules.AnchorReadable || anchor == rules.AnchorFinished || c.closing.readClosed {
				from.path.Interrupt()
			}
			c.in.direct = from.path
			return from, nil
		case from.ready:
			return from, nil
		case c.closing.readClosed:
			return from, io.EOF
		case !c.in.waited:
			c.in.waited = true
		case from.path == nil:
			c.wait(c.readable, c.options.readDeadline)
		default:
			c.mu.Unlock()
			_, _ = from.path.ReadTied(nil) // the next round finds whatever ended it
			c.mu.Lock()
		}
	}
}

// Unread puts bytes that Read gave back in front.
func (c *Conn) Unread(data []byte) {
	c.readers.Lock()
	defer c.readers.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.in.again, c.in.direct = slices.Concat(data, c.in.again), nil
}
