package stream

import (
	"cmp"
	"net"

	"github.com/rsock-go/rnet/internal/leaf/loan"
)

// A lentPiece is the memory that Borrow has handed out, or that Peek has taken
// from the front of the inbox.
type lentPiece struct {
	loan.Ledger
	piece piece
}

func (l *lentPiece) lend(p piece, lender loan.Lender) loan.Loan {
	l.piece = p
	return l.Lend(p.data, lender)
}

func (l *lentPiece) end(serial uint64, n int) (p piece, err error) {
	if err = l.End(serial, n); err == nil {
		p, l.piece = l.piece, piece{}
	}
	return p, err
}

// Borrow waits as Write does, and lends memory to fill. lender goes on to Commit.
func (s *Stream) Borrow(lender loan.Lender) (loan.Loan, error) {
	s.beginWrite()
	defer s.endWrite()
	for {
		if err := s.writeError(); err != nil || s.out.loan.Standing() != 0 {
			return loan.Loan{}, cmp.Or(err, loan.ErrBorrowed)
		}
		if p, ok := s.out.lend(); ok {
			return s.out.loan.lend(p, lender), nil
		}
		s.waitToSend()
	}
}

// BorrowTied is Borrow for a caller that keeps its own books, and goes on to CommitTied.
func (s *Stream) BorrowTied() (bytes []byte, serial uint64, err error) {
	lent, err := s.Borrow(nil)
	return lent.Bytes, s.out.loan.Standing(), err
}

// Commit ends a loan of Borrow, and writes its first n bytes.
func (s *Stream) Commit(serial uint64, n int) (int, error) {
	s.beginWrite()
	defer s.endWrite()
	p, err := s.out.loan.end(serial, n)
	if err != nil {
		return 0, err
	}
	if s.writeError() == nil && s.out.sendLent(p, n) {
		return n, nil
	}
	defer s.out.freeLent(p)
	return s.write(p.data[:n])
}

// Peek waits as Read does, and lends the next bytes. lender goes on to Release.
func (s *Stream) Peek(lender loan.Lender) (loan.Loan, error) {
	s.readers.Lock()
	defer s.readers.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.in.reading = true
	err := s.readError()
	for ; err == errWouldBlock; err = s.readError() { //nolint:errorlint // never wrapped
		s.wait(&s.reader)
	}
	if s.in.reading = false; err != nil {
		return loan.Loan{}, err
	}
	if !s.in.lendFirst() {
		s.in.spill()
	}
	return s.in.loan.lend(s.in.inbox.pop(), lender), nil
}

// Release ends a loan of Peek, and consumes its first n bytes.
func (s *Stream) Release(serial uint64, n int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	p, err := s.in.loan.end(serial, n)
	if err != nil {
		return err
	}
	if s.in.putBack(p, n); s.closing.closed {
		return net.ErrClosed
	}
	s.in.consumed(n)
	s.reopenWindow()
	return nil
}

func (s *Stream) hasLoans() bool { return s.in.loan.Standing() != 0 || s.out.loan.Standing() != 0 }

// RecallLoans is for a tied stream whose connection the program has dropped.
func (s *Stream) RecallLoans() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.recallLoans()
}

// recallLoans ends those that the program can no longer end.
func (s *Stream) recallLoans() {
	if p, err := s.in.loan.end(s.in.loan.Standing(), 0); err == nil {
		s.in.putBack(p, 0)
	}
	if p, err := s.out.loan.end(s.out.loan.Standing(), 0); err == nil {
		s.out.freeLent(p)
	}
}
