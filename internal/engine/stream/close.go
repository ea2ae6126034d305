package stream

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
)

const (
	// closeTimeout is how long Close waits without a sign of progress.
	closeTimeout = time.Second
	// finTimeout is how long it waits when FIN alone has not arrived, and
	// stalledFinTimeout the same once a Close has waited in vain for that host.
	finTimeout, stalledFinTimeout = 50 * time.Millisecond, time.Millisecond
	// orphanTimeout is how long the stream then goes on trying alone, and
	// orphanFinTimeout the same if Close has told the program that all is well.
	orphanTimeout, orphanFinTimeout = 30 * time.Second, 15 * time.Minute

	flushPoll = time.Millisecond
)

// closing is how far the program and its peer have closed the stream.
type closing struct {
	handedOver, closed, readClosed bool
	// peerClosed says that the peer has sent flagClosed.
	peerClosed bool
	// orphaned says that Close has stopped waiting.
	orphaned bool
	// linger is as in SetLinger.
	linger int
	// finWait is set until the first check of Close, which comes after it.
	finWait time.Duration
}

// Close is rsock.Conn.Close.
func (s *Stream) Close() error {
	s.qp.CatchUp() // bytes that wait in the CQ are unread too
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.closed {
		return net.ErrClosed
	}
	if !s.hasLoans() {
		s.cleanup.Stop()
	}
	if s.startClose(); s.closing.linger == 0 || s.qp.Cause().Reported() {
		return nil
	}
	if s.qp.State() == queuepair.Open {
		s.awaitDelivery()
	}
	// What only the peer can tell may be among the completions that the teardown takes in.
	needsPeer := s.out.needsAnswers() || s.qp.Attr().HidesFailures
	for needsPeer && s.qp.State() == queuepair.Draining && s.closeError() != nil {
		s.wait(&s.closer)
	}
	return s.closeError()
}

func (s *Stream) closeError() error {
	if !s.out.unconfirmed() {
		return nil
	}
	return s.qp.Cause().ForClose(s.closing.orphaned, s.closing.peerClosed)
}

// Flush closes a stream that the program has, for a process that is about to exit. It
// waits for the delivery, until no message has been confirmed for as long as patience.
// It polls, since a Close may be the one that waits for the signals.
func (s *Stream) Flush(patience time.Duration) {
	s.mu.Lock()
	isPrograms := s.closing.handedOver
	s.mu.Unlock()
	if !isPrograms {
		return
	}
	s.qp.CatchUp()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeAlone() // the program still runs, so it keeps its loans
	for idle := time.Duration(0); idle < patience && s.qp.State() == queuepair.Open; idle += flushPoll {
		confirmed := s.out.answered()
		s.mu.Unlock()
		time.Sleep(flushPoll)
		s.qp.Poller().TryPoll()
		if s.mu.Lock(); confirmed < s.out.lastData && s.out.answered() > confirmed {
			idle = 0
		}
	}
}

// Reset closes a stream that the program never had.
func (s *Stream) Reset() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closing.linger = 0
	s.startClose()
}

func (s *Stream) startClose() {
	s.closing.closed = true
	s.readDeadline.stop()
	s.writeDeadline.stop()
	if s.qp.State() == queuepair.Open {
		s.peerTimeout.stop() // checkShare's
	}
	s.wakeAll()
	switch unread := s.in.close(); {
	case s.closing.linger == 0:
		s.qp.Fail(failure.ErrClosed)
	case s.tied():
		s.out.leave(flagClosed)
	case unread:
		s.out.close(endReset)
	default:
		s.out.close(endFin)
	}
}

// awaitDelivery waits until the sender has disconnected, or the stream is an orphan.
func (s *Stream) awaitDelivery() {
	// The completion is often there already, and then needs no timer.
	s.mu.Unlock()
	s.qp.Poller().TryPoll()
	s.mu.Lock()
	switch c := &s.closing; {
	case s.qp.State() != queuepair.Open:
		return
	case c.linger > 0:
		s.peerTimeout.start(time.Duration(min(c.linger, 1<<30)) * time.Second)
	default:
		if c.finWait = finTimeout; s.qp.PeerHostStalled() {
			c.finWait = stalledFinTimeout
		}
		s.peerTimeout.start(closeTimeout)
		s.peerTimeout.timer.start(c.finWait)
	}
	for s.qp.State() == queuepair.Open && !s.closing.orphaned {
		s.wait(&s.closer)
	}
}

// noteDelivery renews the wait of Close. Only data's own progress may, so that
// neither a peer's updates nor this end's probes hold a closed stream open.
func (s *Stream) noteDelivery() {
	if s.closing.linger < 0 || s.closing.orphaned {
		s.peerTimeout.renew()
	}
}

// checkPeer runs each time that peerTimeout is due.
func (s *Stream) checkPeer() {
	finWait := s.closing.finWait
	s.closing.finWait = 0
	switch {
	case !s.closing.closed && s.qp.State() == queuepair.Open:
		s.checkShare()
	case finWait > 0 && s.out.unconfirmed() && !s.tied():
		s.peerTimeout.timer.start(s.peerTimeout.period - finWait)
	case finWait == 0 && s.peerTimeout.extend():
	case s.qp.State() == queuepair.Connecting:
		s.qp.Fail(&failure.ProtocolError{Err: errors.New("the dialer never finished the handshake")})
	case s.closing.orphaned:
		s.qp.Fail(failure.ErrClosed)
	default:
		s.qp.MarkStalled()
		s.orphan()
	}
}

// orphan leaves a closed stream to go on trying alone.
func (s *Stream) orphan() {
	s.closing.orphaned = true
	if s.out.unconfirmed() || s.out.needsAnswers() {
		s.peerTimeout.start(orphanTimeout)
	} else {
		s.peerTimeout.start(orphanFinTimeout)
	}
	s.wake(&s.closer)
}

func (s *Stream) CloseWrite() error {
	return s.shutdown(func() {
		s.out.finish(endFin)
		s.out.diverted = s.tied()
		s.wake(&s.writer)
	})
}

func (s *Stream) CloseRead() error {
	return s.shutdown(func() {
		s.closing.readClosed = true
		s.wake(&s.reader)
	})
}

func (s *Stream) shutdown(apply func()) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closing.closed:
		return net.ErrClosed
	case s.qp.State() == queuepair.Ended && !s.in.finReceived:
		return os.NewSyscallError("shutdown", syscall.ENOTCONN)
	}
	apply()
	return nil
}

func (s *Stream) SetLinger(sec int) error { return s.set(func() { s.closing.linger = sec }) }
