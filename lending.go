package rnet

import (
	"io"
	"net"

	"github.com/rsock-go/rnet/internal/lending"
	"github.com/rsock-go/rnet/rsock"
)

var (
	// ErrBorrowed says that a direction already has a buffer out on loan.
	ErrBorrowed = rsock.ErrBorrowed
	// ErrReturned says that a buffer was committed or released before.
	ErrReturned = rsock.ErrReturned
)

// A LendingConn is a connection that can also lend out its buffers, which can
// save the copies of Write and Read. The two styles mix freely.
type LendingConn struct {
	net.Conn
	// One of these is set.
	stream  lender
	copying *lending.Copier
}

type lender interface {
	Borrow() (rsock.SendBuffer, error)
	Peek() (rsock.RecvBuffer, error)
}

// Lending wraps conn. On RDMA both kinds of loan save a copy, and on shm those
// of Peek do; short messages, and loans past a share of the device's buffers,
// are copied all the same. On any other connection, kernel TCP or TLS say, the
// calls work by copying. From then on read and close only through the result.
func Lending(conn net.Conn) *LendingConn {
	switch conn := conn.(type) {
	case *LendingConn:
		return conn
	case lender:
		return &LendingConn{Conn: conn.(net.Conn), stream: conn}
	}
	copying := lending.NewCopier(conn)
	return &LendingConn{Conn: copying, copying: copying}
}

// NetConn returns the connection that was wrapped, for its other methods.
func (c *LendingConn) NetConn() net.Conn {
	if c.copying != nil {
		return c.copying.Conn
	}
	return c.Conn
}

// ReadFrom is that of the connection that was wrapped, so that io.Copy from a
// file can be resumed after a deadline.
func (c *LendingConn) ReadFrom(r io.Reader) (int64, error) { return io.Copy(c.NetConn(), r) }

// A SendBuffer is memory on loan from [LendingConn.Borrow].
type SendBuffer struct {
	// Bytes is the caller's to fill, and must not be touched after Commit. It is
	// valid only while the buffer or its connection is reachable.
	Bytes   []byte
	stream  rsock.SendBuffer
	copying lending.Loan
}

// Borrow waits as Write does until the peer has room, and returns a buffer of
// from one byte to 32 KiB. One may be out at a time. The caller must Commit it,
// even after Close.
func (c *LendingConn) Borrow() (SendBuffer, error) {
	if c.stream != nil {
		b, err := c.stream.Borrow()
		return SendBuffer{Bytes: b.Bytes, stream: b}, err
	}
	loan, err := c.copying.Borrow()
	return SendBuffer{Bytes: loan.Bytes, copying: loan}, err
}

// Commit ends the loan and writes Bytes[:n], as a Write at this moment would.
// Commit(0) just returns the buffer. Only an n out of range leaves the loan
// standing.
func (b SendBuffer) Commit(n int) (int, error) {
	if b.copying.Bytes != nil {
		return b.copying.Commit(n)
	}
	return b.stream.Commit(n)
}

// A RecvBuffer is received bytes on loan from [LendingConn.Peek].
type RecvBuffer struct {
	// Bytes is never empty, and must not be touched after Release. On shm a
	// misbehaving peer can change it while it is being read. It is valid only
	// while the buffer or its connection is reachable.
	Bytes   []byte
	stream  rsock.RecvBuffer
	copying lending.Loan
}

// Peek waits as Read does, and returns the next bytes of the stream where they
// lie, or io.EOF. Until they are released, Read and Peek fail with
// ErrBorrowed. The caller must Release them, even after Close.
func (c *LendingConn) Peek() (RecvBuffer, error) {
	if c.stream != nil {
		b, err := c.stream.Peek()
		return RecvBuffer{Bytes: b.Bytes, stream: b}, err
	}
	loan, err := c.copying.Peek()
	return RecvBuffer{Bytes: loan.Bytes, copying: loan}, err
}

// Release ends the loan and consumes Bytes[:n]. The rest is read again next.
// Only an n out of range leaves the loan standing.
func (b RecvBuffer) Release(n int) error {
	if b.copying.Bytes != nil {
		return b.copying.Release(n)
	}
	return b.stream.Release(n)
}
