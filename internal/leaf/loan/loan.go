// Package loan keeps the books for memory that a connection lends to its caller.
package loan

import (
	"errors"
	"fmt"
	"io"
	"math"
	"sync/atomic"
	"syscall"
)

// These are rsock's errors of the same names.
var (
	ErrBorrowed = errors.New("a borrowed buffer has not been returned")
	ErrReturned = errors.New("the buffer was already returned")
)

// MaxAtLeast is the longest loan that a caller can insist on.
const MaxAtLeast = 64 << 10

// A Size bounds the length of a loan to fill.
type Size struct{ Least, Most int }

// Usual is the size for Borrow.
var Usual = Size{1, 32 << 10}

// AtLeast returns the size of n bytes or more.
func AtLeast(n int) Size { return Size{n, math.MaxInt} }

// CheckLeast refuses a least length that no loan can promise.
func CheckLeast(n int) error {
	if n < 1 || n > MaxAtLeast {
		return fmt.Errorf("least length %d is outside 1 to %d: %w", n, MaxAtLeast, syscall.EINVAL)
	}
	return nil
}

// CutShort returns the error of a Peek that has met err, with too few bytes in hand.
func CutShort(inHand int, err error) error {
	if inHand > 0 && err == io.EOF { //nolint:errorlint // only a bare EOF is an end of stream
		return io.ErrUnexpectedEOF
	}
	return err
}

// A Loan is what rsock.SendBuffer and rsock.RecvBuffer are made of.
type Loan struct {
	Bytes  []byte
	lender Lender
	serial uint64
}

// New returns the loan of a serial. Each call that passes a Loan on copies it
// through memory, so only the outermost makes one. A serial of zero gives none.
func New(bytes []byte, serial uint64, lender Lender) Loan {
	if serial == 0 {
		lender = nil
	}
	return Loan{bytes[:len(bytes):len(bytes)], lender, serial}
}

// A Lender is one direction of a connection. A Loan keeps it reachable.
type Lender interface {
	// EndLoan acts on the first n bytes, if the lender's Ledger lets the loan end.
	EndLoan(serial uint64, n int) (int, error)
}

// End gives the loan back to its lender.
func (l Loan) End(n int) (int, error) {
	if l.lender == nil {
		return 0, ErrReturned
	}
	return l.lender.EndLoan(l.serial, n)
}

// A Ledger allows one loan at a time. Calls of Lend and End must not overlap.
type Ledger struct {
	// out is the serial of the standing loan, or zero.
	out    atomic.Uint64
	serial uint64
	size   int
}

// Standing returns the serial of the loan that is out, or zero.
func (l *Ledger) Standing() uint64 { return l.out.Load() }

// Lend records a loan of bytes, and returns its serial. None may be out.
func (l *Ledger) Lend(bytes []byte) (serial uint64) {
	l.serial, l.size = l.serial+1, len(bytes)
	l.out.Store(l.serial)
	return l.serial
}

// End ends a loan of which n bytes were used, unless that is an error.
func (l *Ledger) End(serial uint64, n int) error {
	switch {
	case serial == 0 || serial != l.Standing():
		return ErrReturned
	case n < 0 || n > l.size:
		return fmt.Errorf("count %d is outside the %d bytes on loan", n, l.size)
	}
	l.out.Store(0)
	return nil
}
