package stream

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/leaf/loan"
)

// Read returns the bytes that have arrived, waiting only if there are none.
func (s *Stream) Read(p []byte) (n int, err error) {
	// The window reopens only afterwards, so even a large p takes a part at a time.
	p = p[:min(len(p), progress.BatchSize*s.qp.Sizes().Payload())]
	s.readers.Lock()
	s.mu.Lock()
	if len(p) > 0 || s.closing.closed {
		s.in.reading = true
		// The wait is here, and not in a helper, to keep the spin's calls shallow.
		for err = s.readError(); err == errWouldBlock; err = s.readError() { //nolint:errorlint // never wrapped
			s.wait(&s.reader)
		}
		if err == nil {
			if n = s.in.copyOut(p, &s.mu.Mutex, s.qp.Poller()); n == 0 {
				err = os.NewSyscallError("read", syscall.EFAULT)
			}
			s.reopenWindow()
		}
		s.in.reading = false
	}
	s.mu.Unlock()
	s.readers.Unlock()
	return n, err
}

// Readable reports whether Read would return at once, and with what error. With
// wait it returns only when that is so.
func (s *Stream) Readable(wait bool) (bool, error) {
	if !wait {
		s.CatchUp()
	}
	s.readers.Lock()
	defer s.readers.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.in.reading = wait
	defer func() { s.in.reading = false }()
	for {
		if err := s.readError(); err != errWouldBlock { //nolint:errorlint // never wrapped
			return true, err
		} else if !wait {
			return false, nil
		}
		s.wait(&s.reader)
	}
}

var errWouldBlock = errors.New("no bytes have arrived")

// readError returns nil if the inbox has bytes for the caller.
func (s *Stream) readError() error {
	switch {
	case s.closing.closed:
		return net.ErrClosed
	case s.readDeadline.expired:
		return os.ErrDeadlineExceeded
	case s.in.loan.Standing() != 0:
		return loan.ErrBorrowed
	case !s.in.inbox.empty():
		return nil
	case s.in.finReceived:
		return io.EOF
	case s.qp.State() == queuepair.Ended:
		return s.qp.Cause().ForRead()
	case s.closing.readClosed:
		return io.EOF
	}
	return errWouldBlock
}

// reopenWindow tells the peer of the room that a read has made, if that is worth a message.
func (s *Stream) reopenWindow() {
	if s.in.window.updateDue() {
		s.out.advance()
	}
}

// Unread puts at most buffers.MaxBlock bytes, which Read gave, back in front.
func (s *Stream) Unread(data []byte) {
	_ = s.set(func() {
		s.in.unconsume(data)
		s.wake(&s.reader)
	})
}

// evict hears the receive pool.
func (s *Stream) evict() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.in.spill(); s.in.reading {
		s.in.window.spilledUnderReader()
	}
}

func (s *Stream) SetReadBuffer(bytes int) error {
	return s.set(func() {
		s.in.window.fix(bytes)
		s.out.advance()
	})
}
