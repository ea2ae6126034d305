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

// lend records the loan of l.piece.
func (l *lentPiece) lend() (bytes []byte, serial uint64, _ error) {
	return l.piece.data, l.Lend(l.piece.data), nil
}

func (l *lentPiece) end(serial uint64, n int) (p piece, err error) {
	if err = l.End(serial, n); err == nil {
		p = l.takePiece()
	}
	return p, err
}

func (l *lentPiece) takePiece() (p piece) {
	p, l.piece = l.piece, piece{}
	return p
}

// A run of shortRun commits under shortLoan has the next loans come from ordinary
// memory. They then go as writes do, and share messages.
const shortLoan, shortRun = 4 << 10, 4

// Borrow waits as Write does, and lends memory to fill. The caller goes on to Commit the serial.
func (s *Stream) Borrow(size loan.Size) (bytes []byte, serial uint64, err error) {
	s.writers.Lock()
	defer s.writers.Unlock()
	return s.BorrowTied(size)
}

// BorrowTied is Borrow for a caller that goes on to CommitTied. It must not overlap WriteTied.
func (s *Stream) BorrowTied(size loan.Size) (bytes []byte, serial uint64, err error) {
	s.mu.Lock()
	defer s.unlockAfterWrite()
	for l := &s.out.loan; ; s.waitToSend() {
		if err := s.writeError(); err != nil || l.Standing() != 0 {
			return nil, 0, cmp.Or(err, loan.ErrBorrowed)
		}
		if s.out.shortCommits == shortRun && size.Least < shortLoan && s.out.writable() {
			l.piece = s.out.lendBlock(size)
			return l.lend()
		}
		if p, ok := s.out.lend(size); ok {
			l.piece = p
			return l.lend()
		}
	}
}

// endBorrow ends the program's loan, of which it has filled n bytes. It returns the
// block that they lie in. If there is none, the caller goes on to takePiece.
func (s *sender) endBorrow(serial uint64, n int) (block *buffers.Block, err error) {
	if err = s.loan.End(serial, n); err != nil {
		return nil, err
	}
	if n >= shortLoan {
		s.shortCommits = 0
	} else if n > 0 {
		s.shortCommits = min(s.shortCommits+1, shortRun)
	}
	if block = s.loan.piece.block; block != nil {
		s.loan.piece = piece{}
	}
	return block, nil
}

// Commit ends a loan of Borrow, and writes its first n bytes.
func (s *Stream) Commit(serial uint64, n int) (int, error) {
	s.beginWrite()
	defer s.endWrite()
	switch block, err := s.out.endBorrow(serial, n); {
	case err != nil:
		return 0, err
	case block != nil:
		defer block.Free()
		return s.write(block.Bytes[:n])
	}
	return s.commit(s.out.loan.takePiece(), n)
}

func (s *Stream) commit(p piece, n int) (int, error) {
	if s.writeError() == nil && s.out.sendLent(p, n) {
		return n, nil
	}
	defer s.out.freeLent(p)
	return s.write(p.data[:n])
}

// awaitBytes returns nil once the inbox has bytes for the caller.
func (s *Stream) awaitBytes() error { return s.awaitReadable((*Stream).readError) }

func (s *Stream) awaitReadable(readError func(*Stream) error) error {
	s.in.reading = true
	err := readError(s)
	for ; err == errWouldBlock; err = readError(s) { //nolint:errorlint // never wrapped
		s.wait(&s.reader)
	}
	s.in.reading = false
	return err
}

// Peek waits as Read does, and lends the next bytes, at least so many. The caller
// goes on to Release the serial.
func (s *Stream) Peek(least int) (bytes []byte, serial uint64, err error) {
	s.readers.Lock()
	defer s.readers.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	err = s.awaitBytes()
	if err == nil && len(s.in.inbox.first().data) < least {
		err = s.join(least)
	}
	if err != nil {
		return nil, 0, err
	}
	if !s.in.lendFirst() {
		s.in.spill()
	}
	s.in.loan.piece = s.in.inbox.pop()
	return s.in.loan.lend()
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
