package anchor

import (
	"cmp"
	"errors"
	"net"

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

func (c *Conn) borrow(lender loan.Lender) (loan.Loan, error) {
	c.writers.Lock()
	defer c.writers.Unlock()
	l := &c.lent
	if c.direct != nil && l.Standing() == 0 {
		bytes, serial, err := c.direct.BorrowTied()
		if err == nil {
			l.path, l.serial = c.direct, serial
			return l.Lend(bytes, lender), nil
		} else if !errors.Is(err, stream.ErrDiverted) {
			return loan.Loan{}, err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.writeError(); err != nil || l.Standing() != 0 {
		return loan.Loan{}, cmp.Or(err, loan.ErrBorrowed)
	}
	l.path, l.block = nil, buffers.GetBlock(buffers.MaxBlock)
	return l.Lend(l.block.Bytes, lender), nil
}

func (c *Conn) commit(serial uint64, n int) (int, error) {
	c.writers.Lock()
	defer c.writers.Unlock()
	l := &c.lent
	if err := l.End(serial, n); err != nil {
		return 0, err
	}
	if l.path != nil {
		sent, err := l.path.CommitTied(l.serial, n, c.write)
		if errors.Is(err, stream.ErrDiverted) {
			// The path has every byte, and has not said that they are safe.
			return c.writeByRules(make([]byte, sent), sent, err)
		}
		return sent, err
	}
	defer l.block.Free()
	return c.write(l.block.Bytes[:n])
}

func (c *Conn) peek(lender loan.Lender) (loan.Loan, error) {
	c.readers.Lock()
	defer c.readers.Unlock()
	l := &c.in.lent
	for from := (source{path: c.in.direct}); ; {
		if from.data != nil {
			l.path = nil
			return l.Lend(from.data, lender), nil
		}
		if from.path != nil {
			bytes, serial, err := from.path.PeekTied()
			if err == nil {
				l.path, l.serial, c.in.direct = from.path, serial, nil
				return l.Lend(bytes, lender), nil
			} else if !errors.Is(err, stream.ErrDiverted) {
				return loan.Loan{}, err
			}
		}
		var err error
		c.mu.Lock()
		from, err = c.awaitSource(0, c.findSource)
		c.mu.Unlock()
		if err != nil {
			return loan.Loan{}, err
		}
	}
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
