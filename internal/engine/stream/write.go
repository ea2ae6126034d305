package stream

import (
	"net"
	"os"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

// Write returns once the sender has accepted all of p.
func (s *Stream) Write(p []byte) (int, error) {
	s.beginWrite()
	n, err := s.write(p)
	s.endWrite()
	return n, err
}

func (s *Stream) beginWrite() {
	s.writers.Lock()
	s.mu.Lock()
}

func (s *Stream) endWrite() {
	s.out.endWrite()
	coalescing := s.out.coalesced != nil
	s.mu.Unlock()
	s.writers.Unlock()
	if coalescing {
		s.qp.Poller().EnsureWatched()
	}
}

func (s *Stream) write(p []byte) (n int, err error) {
	coalesce := len(p) < s.out.maxPayload
	for {
		if err := s.writeError(); err != nil || len(p) == 0 {
			return n, err
		}
		accepted, ok := s.out.accept(p[n:], coalesce)
		switch n += accepted; {
		case !ok:
			return n, os.NewSyscallError("write", syscall.EFAULT)
		case n == len(p):
			return n, nil
		case accepted == 0:
			s.waitToSend()
		default:
			// A long write lets completions and the reader in between segments.
			s.mu.Unlock()
			s.mu.LockInTurn()
		}
	}
}

func (s *Stream) writeError() error {
	switch {
	case s.closing.closed:
		return net.ErrClosed
	case s.writeDeadline.expired:
		return os.ErrDeadlineExceeded
	case s.out.ending != endNone:
		return os.NewSyscallError("write", syscall.EPIPE)
	case s.qp.State() == queuepair.Ended:
		return s.qp.Cause().ForWrite(s.in.finReceived)
	}
	return nil
}

func (s *Stream) waitToSend() {
	s.out.countStall()
	s.wait(&s.writer)
}

// offerBuffer hears the send pool.
func (s *Stream) offerBuffer(b *buffers.Buffer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.out.takeOffer(b, s.writer.Waiting())
	s.wake(&s.writer)
}

// WriteBuffers writes the slices as one Write of them all would.
func (s *Stream) WriteBuffers(slices [][]byte) (total int64, err error) {
	scratch := buffers.GetBlock(buffers.MaxBlock)
	defer scratch.Free()
	s.beginWrite()
	defer s.endWrite()
	for {
		var next []byte
		next, slices = pack(scratch.Bytes[:0], slices)
		n, err := s.write(next)
		if call, ok := err.(*os.SyscallError); ok { //nolint:errorlint // write made it
			call.Syscall = "writev"
		}
		if total += int64(n); err != nil || len(slices) == 0 {
			return total, err
		}
	}
}

// pack joins the leading slices that fit in scratch, or returns the first alone,
// as it does one that faults.
func pack(scratch []byte, slices [][]byte) (next []byte, others [][]byte) {
	if len(slices) == 1 || len(slices) > 1 && len(slices[0])+len(slices[1]) > cap(scratch) {
		return slices[0], slices[1:]
	}
	for len(slices) > 0 && len(scratch)+len(slices[0]) <= cap(scratch) {
		n, ok := guarded.Copy(scratch[len(scratch):cap(scratch)], slices[0])
		switch {
		case ok:
			scratch, slices = scratch[:len(scratch)+n], slices[1:]
		case len(scratch) > 0:
			return scratch, slices
		default:
			return slices[0], slices[1:]
		}
	}
	return scratch, slices
}

func (s *Stream) SetWriteBuffer(bytes int) error {
	return s.set(func() {
		s.out.writeBuffer = bytes
		s.wake(&s.writer)
	})
}

func (s *Stream) SetNoDelay(noDelay bool) error {
	return s.set(func() { s.out.delay = !noDelay && !s.qp.Attr().CopiesOnPost })
}
