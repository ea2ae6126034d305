package anchor

import (
	"cmp"
	"errors"
	"net"
	"slices"

	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/leaf/loan"
)

// A sendLoan is a path's memory under that path's serial, or else a block.
type sendLoan struct {
	loan.Ledger
	path   *stream.Stream
	serial uint64
	block  *buffers.Block
}

// A recvLoan is a path's bytes under that path's serial, or else a source's data.
type recvLoan struct {
	loan.Ledger
	path   *stream.Stream
	serial uint64
}

func (c *Conn) borrow(size loan.Size) (bytes []byte, serial uint64, err error) {
	c.writers.Lock()
	defer c.writers.Unlock()
	l := &c.lent
	if c.direct != nil && l.Standing() == 0 {
		bytes, serial, err := c.direct.BorrowTied(size)
		if err == nil {
			l.path, l.serial = c.direct, serial
			return bytes, l.Lend(bytes), nil
		} else if !errors.Is(err, stream.ErrDiverted) {
			return nil, 0, err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.writeError(); err != nil || l.Standing() != 0 {
		return nil, 0, cmp.Or(err, loan.ErrBorrowed)
	}
	l.path, l.block = nil, buffers.GetBlock(buffers.MaxBlock)
	bytes = l.block.Bytes[:min(buffers.MaxBlock, size.Most)]
	return bytes, l.Lend(bytes), nil
}

func (c *Conn) commit(serial uint64, n int) (int, error) {
	c.writers.Lock()
	defer c.writers.Unlock()
	l := &c.lent
	if err := l.End(serial, n); err != nil {
		return 0, err
	}
	if l.path != nil {
		return c.confirm(l.path.CommitTied(l.serial, n, c.write))
	}
	defer l.block.Free()
	return c.write(l.block.Bytes[:n])
}

// confirm ends the commit of a path's memory.
func (c *Conn) confirm(sent int, err error) (int, error) {
	if errors.Is(err, stream.ErrDiverted) {
		// The path has every byte, and has not said that they are safe.
		return c.writeByRules(make([]byte, sent), sent, err)
	}
	return sent, err
}

func (c *Conn) peek(least int) (bytes []byte, serial uint64, err error) {
	c.readers.Lock()
	defer c.readers.Unlock()
	l := &c.in.lent
	for from := (source{path: c.in.direct}); ; {
		if len(from.data) >= least {
			l.path = nil
			return from.data, l.Lend(from.data), nil
		}
		split := from.data != nil
		if from.path != nil {
			bytes, serial, err := from.path.PeekTied(least)
			if bytes != nil {
				l.path, l.serial, c.in.direct = from.path, serial, nil
				return bytes, l.Lend(bytes), nil
			} else if split = err == nil; !split && !errors.Is(err, stream.ErrDiverted) {
				return nil, 0, err
			}
		}
		if c.mu.Lock(); split {
			from, err = c.join(least)
		} else {
			from, err = c.awaitSource(0, c.findSource)
		}
		c.mu.Unlock()
		if err != nil {
			return nil, 0, err
		}
	}
}

// join waits until in.again has size bytes, and leaves those after them where they lie.
func (c *Conn) join(size int) (source, error) {
	in := &c.in
	defer func() { in.direct = nil }()
	for len(in.again) < size {
		from, err := c.awaitSource(0, func() (source, error) {
			if len(in.again) >= size { // a Detach has gathered them
				return source{ready: true}, nil
			}
			return c.nextSource()
		})
		if err != nil {
			return source{}, loan.CutShort(len(in.again), err)
		}
		had := len(in.again)
		missing := max(size-had, 0)
		in.again = slices.Grow(in.again, missing)
		var n int
		if into := in.again[had:][:missing]; from.path != nil {
			n = from.path.Take(into)
			in.TookPath(n)
		} else {
			n = copy(into, from.data)
			c.tookStashed(n)
		}
		in.again = in.again[:had+n]
	}
	return source{data: in.again}, nil
}

func (c *Conn) release(serial uint64, n int) error {
	l := &c.in.lent
	// Once the loan is over, a Read may hold the lock for as long as it likes.
	if l.Standing() != serial {
		return loan.ErrReturned
	}
	c.readers.Lock()
	defer c.readers.Unlock()
	if err := l.End(serial, n); err != nil {
		return err
	}
	if l.path != nil {
		_ = l.path.Release(l.serial, n) // it fails only once closed
		if c.in.TookPath(n); len(c.in.again) == 0 {
			c.in.direct = l.path
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.closed {
		return net.ErrClosed
	}
	if l.path == nil {
		c.took(n)
	}
	return nil
}
