// Package lending gives any net.Conn the borrowing calls of a stream, by copying.
package lending

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/relay"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
	"github.com/rsock-go/rnet/internal/leaf/loan"
	"github.com/rsock-go/rnet/rsock"
)

const bufferSize = loan.MaxAtLeast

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
	// pending is what was read and is not yet consumed.
	pending []byte
	loan.Ledger
}

// sendLender and recvLender take a Copier's loans back.
type (
	sendLender Copier
	recvLender Copier
)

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
	case d.Standing() != 0:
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

// Borrow lends the send buffer.
func (c *Copier) Borrow() (rsock.SendBuffer, error) { return c.borrow(loan.Usual.Most) }

// BorrowAtLeast lends all of it.
func (c *Copier) BorrowAtLeast(n int) (rsock.SendBuffer, error) {
	if err := loan.CheckLeast(n); err != nil {
		return rsock.SendBuffer{}, c.opError("write", err)
	}
	return c.borrow(bufferSize)
}

func (c *Copier) borrow(size int) (rsock.SendBuffer, error) {
	d := &c.send
	d.turn.Lock()
	defer d.turn.Unlock()
	if err := c.usable("write", d); err != nil {
		return rsock.SendBuffer{}, err
	}
	room := d.memory()[:size]
	return rsock.SendBuffer(loan.New(room, d.Lend(room), (*sendLender)(c))), nil
}

func (l *sendLender) EndLoan(serial uint64, n int) (int, error) {
	c, d := (*Copier)(l), &l.send
	d.turn.Lock()
	defer d.turn.Unlock()
	if err := d.End(serial, n); err != nil {
		return 0, c.opError("write", err)
	}
	return c.Write(d.buffer[:n])
}

// PeekAtLeast lends the next bytes of the stream.
func (c *Copier) PeekAtLeast(least int) (rsock.RecvBuffer, error) {
	if err := loan.CheckLeast(least); err != nil {
		return rsock.RecvBuffer{}, c.opError("read", err)
	}
	d := &c.receive
	d.turn.Lock()
	defer d.turn.Unlock()
	if err := c.usable("read", d); err != nil {
		return rsock.RecvBuffer{}, err
	}
	if len(d.pending) < least {
		d.pending = append(d.memory()[:0], d.pending...)
		// An error that comes with enough bytes is the next Read's too.
		n, err := io.ReadAtLeast(c.Conn, d.buffer[len(d.pending):], least-len(d.pending))
		if d.pending = d.buffer[:len(d.pending)+n]; err != nil {
			return rsock.RecvBuffer{}, loan.CutShort(len(d.pending), err)
		}
	}
	return rsock.RecvBuffer(loan.New(d.pending, d.Lend(d.pending), (*recvLender)(c))), nil
}

func (l *recvLender) EndLoan(serial uint64, n int) (int, error) {
	c, d := (*Copier)(l), &l.receive
	// Once the loan is over, a Read may hold the turn for as long as it likes.
	if d.Standing() != serial {
		return 0, c.opError("read", loan.ErrReturned)
	}
	d.turn.Lock()
	defer d.turn.Unlock()
	if err := d.End(serial, n); err != nil {
		return 0, c.opError("read", err)
	}
	if d.pending = d.pending[n:]; c.closed.Load() {
		return 0, c.opError("read", net.ErrClosed)
	}
	return n, nil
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

// CopyFrom writes what r gives until its EOF. It does not trust the ReadFrom of a
// wrapper, which may be that of the connection beneath its Write.
func (c *Copier) CopyFrom(r io.Reader) (int64, error) {
	if tcp, ok := c.Conn.(*net.TCPConn); ok {
		return tcp.ReadFrom(r)
	}
	return relay.ReadFrom(c.Conn, nil, r)
}
