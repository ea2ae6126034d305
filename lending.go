package rnet

import (
	"io"
	"net"

	"github.com/rsock-go/rnet/internal/lending"
	"github.com/rsock-go/rnet/internal/negotiate"
	"github.com/rsock-go/rnet/rsock"
)

var (
	// ErrBorrowed says that a direction already has a buffer out on loan.
	ErrBorrowed = rsock.ErrBorrowed
	// ErrReturned says that a buffer was committed or released before.
	ErrReturned = rsock.ErrReturned
)

// MaxAtLeast is the most that BorrowAtLeast and PeekAtLeast can be asked for: 64 KiB.
const MaxAtLeast = rsock.MaxAtLeast

// A LendingConn is a connection that can also lend out its buffers, which can
// save the copies of Write and Read. The two styles mix freely.
//
// It has the methods of a [Conn] but WriteTo, which io.Copy would call in place of
// the Read of a type that embeds it. A method that the wrapped connection lacks, such
// as CloseRead on TLS, fails with an error that matches [errors.ErrUnsupported].
type LendingConn struct {
	net.Conn
	lender negotiate.Lender
}

// Lending wraps conn. On RDMA and shm both kinds of loan save a copy. Short
// messages, and loans past a share of the device's buffers, are copied all the
// same, as are bytes that kernel TCP carries while the path
// cannot. On any other connection, plain TCP or TLS say, the calls work by
// copying. From then on read and close only through the result.
func Lending(conn net.Conn) *LendingConn {
	if conn, ok := conn.(*LendingConn); ok {
		return conn
	}
	// A wrapper gets copies: a loan from beneath it would bypass its Read and Write.
	if lender := negotiate.AsLender(conn); lender != nil {
		return &LendingConn{conn, lender}
	}
	copying := lending.NewCopier(conn)
	return &LendingConn{copying, copying}
}

// NetConn returns the connection that was wrapped, for its other methods.
func (c *LendingConn) NetConn() net.Conn {
	if copying, ok := c.Conn.(*lending.Copier); ok {
		return copying.Conn
	}
	return c.Conn
}

// ReadFrom is that of the connection that was wrapped, so that io.Copy from a
// file can be resumed after a deadline. A program's own type gets calls of Write.
func (c *LendingConn) ReadFrom(r io.Reader) (int64, error) {
	if copying, ok := c.Conn.(*lending.Copier); ok {
		return copying.CopyFrom(r)
	}
	return io.Copy(c.Conn, r)
}

type (
	// A SendBuffer is memory on loan from [LendingConn.Borrow]. The caller fills
	// its field Bytes, and its method Commit(n) writes the first n of them.
	SendBuffer = rsock.SendBuffer
	// A RecvBuffer is received bytes on loan from [LendingConn.Peek]. The caller
	// reads its field Bytes, and its method Release(n) consumes the first n of them.
	RecvBuffer = rsock.RecvBuffer
)

// Borrow waits as Write does until the peer has room, and returns a buffer of
// from one byte to 32 KiB. One may be out at a time. The caller must Commit it,
// even after Close.
func (c *LendingConn) Borrow() (SendBuffer, error) { return c.lender.Borrow() }

// BorrowAtLeast is Borrow for a buffer of n bytes or more, where n is from 1 to
// [MaxAtLeast]. The buffer may be longer than Borrow's, which suits bulk. A Commit
// of more than the peer has room for waits as Write does.
func (c *LendingConn) BorrowAtLeast(n int) (SendBuffer, error) { return c.lender.BorrowAtLeast(n) }

// Peek waits as Read does, and returns the next bytes of the stream where they
// lie, or io.EOF. Until they are released, Read and Peek fail with
// ErrBorrowed. The caller must Release them, even after Close.
func (c *LendingConn) Peek() (RecvBuffer, error) { return c.lender.PeekAtLeast(1) }

// PeekAtLeast is Peek for n bytes or more, where n is from 1 to [MaxAtLeast]. If they
// do not lie together, it copies them. If the stream ends after fewer, it returns
// io.ErrUnexpectedEOF. No error consumes any.
func (c *LendingConn) PeekAtLeast(n int) (RecvBuffer, error) { return c.lender.PeekAtLeast(n) }
