package stream

import (
	"cmp"
	"net"

	"github.com/rsock-go/rnet/internal/engine/buffers"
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

// A run of shortRun commits under shortLoan has the next loans come from ordinary
// memory. They then go as writes do, and share messages.
const shortLoan, shortRun = 4 << 10, 4

// Borrow waits as Write does, and lends memory to fill. lender goes on to Commit.
func (s *Stream) Borrow(size loan.Size, lender loan.Lender) (loan.Loan, error) {
	s.beginWrite()
	defer s.endWrite()
	return s.borrow(size, lender)
}

func (s *Stream) borrow(size loan.Size, lender loan.Lender) (loan.Loan, error) {
	for {
		if err := s.writeError(); err != nil || s.out.loan.Standing() != 0 {
			return loan.Loan{}, cmp.Or(err, loan.ErrBorrowed)
		}
		if s.out.shortCommits == shortRun && size.Least < shortLoan && s.out.writable() {
			return s.out.loan.lend(s.out.lendBlock(size), lender), nil
		}
		if p, ok := s.out.lend(size); ok {
			return s.out.loan.lend(p, lender), nil
		}
		s.waitToSend()
	}
}

// BorrowTied is Borrow for a caller that keeps its own books, and goes on to
// CommitTied. It must not overlap WriteTied.
func (s *Stream) BorrowTied(size loan.Size) (bytes []byte, serial uint64, err error) {
	s.mu.Lock()
	defer s.unlockAfterWrite()
	lent, err := s.borrow(size, nil)
	return lent.Bytes, s.out.loan.Standing(), err
}

// endBorrow ends the program's loan, of which it has filled n bytes.
func (s *sender) endBorrow(serial uint64, n int) (piece, error) {
	p, err := s.loan.end(serial, n)
	if err == nil && n >= shortLoan {
		s.shortCommits = 0
	} else if err == nil && n > 0 && !s.qp.Attr().CopiesOnPost {
		s.shortCommits = min(s.shortCommits+1, shortRun)
	}
	return p, err
}

// Commit ends a loan of Borrow, and writes its first n bytes.
func (s *Stream) Commit(serial uint64, n int) (int, error) {
	s.beginWrite()
	defer s.endWrite()
	p, err := s.out.endBorrow(serial, n)
	if err != nil {
		return 0, err
	}
	return s.commit(p, n)
}

func (s *Stream) commit(p piece, n int) (int, error) {
	if s.writeError() == nil && s.out.sendLent(p, n) {
		return n, nil
	}
	defer s.out.freeLent(p)
	return s.write(p.data[:n])
}

// awaitBytes returns nil once the inbox has bytes for the caller.
func (s *Stream) awaitBytes() error {
	s.in.reading = true
	err := s.readError()
	for ; err == errWouldBlock; err = s.readError() { //nolint:errorlint // never wrapped
		s.wait(&s.reader)
	}
	s.in.reading = false
	return err
}

// Peek waits as Read does, and lends the next bytes, at least so many. lender goes
// on to Release.
func (s *Stream) Peek(least int, lender loan.Lender) (loan.Loan, error) {
	s.readers.Lock()
	defer s.readers.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.awaitBytes()
	if err == nil && len(s.in.inbox.first().data) < least {
		err = s.join(least)
	}
	if err != nil {
		return loan.Loan{}, err
	}
	if !s.in.lendFirst() {
		s.in.spill()
	}
	return s.in.loan.lend(s.in.inbox.pop(), lender), nil
}

// join makes one piece of the next size bytes, and leaves those after them where
// they lie. It reads them, since the window may be smaller.
func (s *Stream) join(size int) (err error) {
	block, n := s.in.inbox.charge(buffers.GetBlock(size)), 0
	for err == nil && n < size {
		n += s.in.copyOut(block.Bytes[n:size], &s.mu.Mutex, s.qp.Poller())
		if s.reopenWindow(); n < size {
			err = s.awaitBytes()
		}
	}
	if s.in.closed() || n == 0 {
		s.in.inbox.freeBlock(block)
		return cmp.Or(err, net.ErrClosed)
	}
	s.in.inbox.unpop(piece{data: block.Bytes[:n], block: block})
	s.in.readTwice += n
	return loan.CutShort(n, err)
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
