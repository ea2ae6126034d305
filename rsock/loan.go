package rsock

import "github.com/rsock-go/rnet/internal/leaf/loan"

// A SendBuffer is memory on loan from Borrow. Its one field, Bytes []byte, is the
// caller's to fill, and must not be touched after Commit. It is valid only while
// the SendBuffer or its connection is reachable. It is not cleared, and on shared
// memory a peer of the same user can see it while it is being filled.
type SendBuffer loan.Loan

// MaxAtLeast is the most that BorrowAtLeast and PeekAtLeast can be asked for: 64 KiB.
const MaxAtLeast = loan.MaxAtLeast

// Borrow waits as Write does until the peer has room, and returns a buffer of
// at most that room, one segment and 32 KiB. What the caller puts there is
// not copied.
//
// One buffer may be out at a time. The caller must Commit it, even after Close.
func (c *Conn) Borrow() (SendBuffer, error) {
	bytes, serial, err := c.engine().Borrow(loan.Usual)
	return SendBuffer(loan.New(bytes, serial, (*sendLender)(c))), c.result("write", err)
}

// BorrowAtLeast is Borrow for a buffer of n bytes or more, up to a segment. n is
// from 1 to MaxAtLeast. A Commit of more than one segment, or than the peer has
// room for, copies and waits as Write does.
func (c *Conn) BorrowAtLeast(n int) (SendBuffer, error) {
	if err := loan.CheckLeast(n); err != nil {
		return SendBuffer{}, c.result("write", err)
	}
	bytes, serial, err := c.engine().Borrow(loan.AtLeast(n))
	return SendBuffer(loan.New(bytes, serial, (*sendLender)(c))), c.result("write", err)
}

// Commit ends the loan and writes Bytes[:n], as a Write at this moment would.
// It waits only if other writes have taken the room meanwhile. Commit(0) just
// returns the buffer. Only an n out of range leaves the loan standing.
func (b SendBuffer) Commit(n int) (int, error) { return loan.Loan(b).End(n) }

// A RecvBuffer is received bytes on loan from Peek. Its one field, Bytes []byte,
// is never empty, and must not be touched after Release. It is valid only while
// the RecvBuffer or its connection is reachable. On shared memory a misbehaving
// peer can change it while it is being read.
type RecvBuffer loan.Loan

// Peek waits as Read does, and returns the next bytes of the stream where they
// lie. Until they are released, Read and Peek fail with ErrBorrowed. The caller
// must Release them, even after Close.
func (c *Conn) Peek() (RecvBuffer, error) { return c.PeekAtLeast(1) }

// PeekAtLeast is Peek for n bytes or more, where n is from 1 to MaxAtLeast. If they
// do not lie together, it copies just those n. If the stream ends after fewer, it
// returns io.ErrUnexpectedEOF. No error consumes any.
func (c *Conn) PeekAtLeast(n int) (RecvBuffer, error) {
	if err := loan.CheckLeast(n); err != nil {
		return RecvBuffer{}, c.result("read", err)
	}
	bytes, serial, err := c.engine().Peek(n)
	return RecvBuffer(loan.New(bytes, serial, (*recvLender)(c))), c.result("read", err)
}

// Release ends the loan and consumes Bytes[:n]. The rest is read again next.
// Only an n out of range leaves the loan standing.
func (b RecvBuffer) Release(n int) error {
	_, err := loan.Loan(b).End(n)
	return err
}

type (
	sendLender Conn
	recvLender Conn
)

func (l *sendLender) EndLoan(serial uint64, n int) (int, error) {
	c := (*Conn)(l)
	n, err := c.engine().Commit(serial, n)
	return n, c.result("write", err)
}

func (l *recvLender) EndLoan(serial uint64, n int) (int, error) {
	c := (*Conn)(l)
	return n, c.result("read", c.engine().Release(serial, n))
}
