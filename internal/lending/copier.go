// Package lending gives any net.Conn the borrowing calls of a stream, by copying.
package lending

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rsock-go/rnet/internal/leaf/guarded"
	"github.com/rsock-go/rnet/rsock"
)

const bufferSize = 32 << 10

// A Copier lends out a buffer of its own in each direction.
type Copier struct {
	net.Conn
	// raw, if set, tells whether a deadline has passed without doing I/O.
	raw           syscall.RawConn
	closed        atomic.Bool
	send, receive direction
}

type direction struct {
	// turn is held for a whole call, so that concurrent ones keep their order.
	turn   sync.Mutex
	buffer []byte
	// pending is what is on loan, or was read and is not yet consumed.
	pending []byte
	serial  uint64
	// out is the serial of the standing loan, or zero. It is written under turn.
	out atomic.Uint64
}

// A Loan is the buffer of one direction.
type Loan struct {
	Bytes  []byte
	copier *Copier
	serial uint64
}

// NewCopier wraps conn.
func NewCopier(conn net.Conn) *Copier {
	c := &Copier{Conn: conn}
	if conn, ok := conn.(syscall.Conn); ok {
		c.raw, _ = conn.SyscallConn()
	}
	return c
}

// Close closes the connection.
func (c *Copier) Close() error {
	c.closed.Store(true)
	return c.Conn.Close()
}

func (c *Copier) opError(op string, err error) error {
	if inner, ok := errors.AsType[*net.OpError](err); ok {
		err = inner.Err
	}
	return &net.OpError{Op: op, Net: c.LocalAddr().Network(), Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// usable returns the error that a call would fail with before it did any I/O.
func (c *Copier) usable(op string, d *direction) error {
	var err error
	switch ready := func(uintptr) bool { return true }; {
	case c.closed.Load():
		err = net.ErrClosed
	case d.out.Load() != 0:
		err = rsock.ErrBorrowed
	case c.raw != nil && d == &c.send:
		err = c.raw.Write(ready)
	case c.raw != nil:
		err = c.raw.Read(ready)
	}
	if err != nil {
		return c.opError(op, err)
	}
	return nil
}

func (d *direction) memory() []byte {
	if d.buffer == nil {
		d.buffer = make([]byte, bufferSize)
	}
	return d.buffer
}

func (c *Copier) lend(d *direction) Loan {
	d.serial++
	d.out.Store(d.serial)
	return Loan{d.pending[:len(d.pending):len(d.pending)], c, d.serial}
}

func (l Loan) end(op string, d *direction, n int) error {
	switch {
	case d.out.Load() != l.serial:
		return l.copier.opError(op, rsock.ErrReturned)
	case n < 0 || n > len(d.pending):
		return l.copier.opError(op, fmt.Errorf("count %d is outside the %d bytes on loan", n, len(d.pending)))
	}
	d.out.Store(0)
	return nil
}

// Borrow lends the send buffer.
func (c *Copier) Borrow() (Loan, error) {
	d := &c.send
	d.turn.Lock()
	defer d.turn.Unlock()
	if err := c.usable("write", d); err != nil {
		return Loan{}, err
	}
	d.pending = d.memory()
	return c.lend(d), nil
}

// Commit ends a loan of Borrow and writes its first n bytes.
func (l Loan) Commit(n int) (int, error) {
	d := &l.copier.send
	d.turn.Lock()
	defer d.turn.Unlock()
	if err := l.end("write", d, n); err != nil {
		return 0, err
	}
	return l.copier.Write(d.pending[:n])
}

// Peek lends the next bytes of the stream.
func (c *Copier) Peek() (Loan, error) {
	d := &c.receive
	d.turn.Lock()
	defer d.turn.Unlock()
	if err := c.usable("read", d); err != nil {
		return Loan{}, err
	}
	if len(d.pending) == 0 {
		// An error that comes with bytes is the next Read's too.
		n, err := io.ReadAtLeast(c.Conn, d.memory(), 1)
		if err != nil {
			return Loan{}, err
		}
		d.pending = d.buffer[:n]
	}
	return c.lend(d), nil
}

// Release ends a loan of Peek and consumes its first n bytes.
func (l Loan) Release(n int) error {
	c, d := l.copier, &l.copier.receive
	// Once the loan is over, a Read may hold the turn for as long as it likes.
	if d.out.Load() != l.serial {
		return c.opError("read", rsock.ErrReturned)
	}
	d.turn.Lock()
	defer d.turn.Unlock()
	if err := l.end("read", d, n); err != nil {
		return err
	}
	d.pending = d.pending[n:]
	if c.closed.Load() {
		return c.opError("read", net.ErrClosed)
	}
	return nil
}

// Read returns what Peek left over before it reads on.
func (c *Copier) Read(p []byte) (int, error) {
	d := &c.receive
	d.turn.Lock()
	defer d.turn.Unlock()
	if len(d.pending) == 0 || len(p) == 0 {
		return c.Conn.Read(p)
	}
	if err := c.usable("read", d); err != nil {
		return 0, err
	}
	n, ok := guarded.Copy(p, d.pending)
	if !ok {
		return 0, c.opError("read", os.NewSyscallError("read", syscall.EFAULT))
	}
	d.pending = d.pending[n:]
	return n, nil
}
