package stream

import (
	"net"
	"os"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/relay"
)

// Write returns once the sender has accepted all of p.
func (s *Stream) Write(p []byte) (int, error) {
	s.beginWrite()
	n, err := s.write(p)
	s.unlockAfterWrite()
	s.writers.Unlock()
	return n, err
}

func (s *Stream) beginWrite() {
	s.writers.Lock()
	s.mu.Lock()
}

func (s *Stream) endWrite() {
	s.unlockAfterWrite()
	s.writers.Unlock()
}

func (s *Stream) unlockAfterWrite() {
	s.out.endWrite()
	watch := s.reader.Asleep() && s.qp.Poller().ExpectAnswer() || s.out.coalesced != nil
	s.mu.Unlock()
	if watch {
		s.qp.Poller().EnsureWatched()
	}
}

func (s *Stream) write(p []byte) (n int, err error) {
	coalesce := len(p) < s.out.maxPayload
	for {
		if err := s.writeError(); err != nil || len(p) == 0 {
			return n, err
		}
		if len(p)-n >= claimedWrite {
			sent, err := s.writeClaimed(p[n:])
			if n += sent; err != nil || n == len(p) {
				return n, err
			} else if sent > 0 {
				continue
			}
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
			s.qp.Poller().Tend()
			s.mu.LockInTurn()
		}
	}
}

func (s *Stream) writeError() error {
	switch {
	case s.out.diverted:
		return ErrDiverted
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
	s.watchShare()
	s.wait(&s.writer)
}

// offerBuffer hears the send pool.
func (s *Stream) offerBuffer(b *buffers.Buffer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	resending := s.tie != nil && s.tie.wantsRoom
	s.out.takeOffer(b, s.writer.Waiting() || resending)
	if s.wake(&s.writer); resending {
		s.tie.notify()
	}
}

// WriteBuffers writes the slices as one Write of them all would.
func (s *Stream) WriteBuffers(slices [][]byte) (int64, error) {
	s.beginWrite()
	defer s.endWrite()
	return relay.WriteBuffers(slices, s.write)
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
