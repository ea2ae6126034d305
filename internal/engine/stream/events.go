package stream

import "github.com/rsock-go/rnet/internal/leaf/logging"

// These methods and OnMessage make a Stream the owner of its queue pair.

// OnCompletions sends what was waiting for them, and wakes the calls that can go on.
func (s *Stream) OnCompletions(delivered bool) {
	if delivered && s.closing.closed {
		s.noteDelivery()
	}
	if s.out.advance(); s.tied() {
		s.tiedCompletions(delivered)
	}
	if !s.in.inbox.empty() || s.in.finReceived {
		s.wake(&s.reader)
	}
	switch {
	case !s.writer.Waiting():
	case s.out.writable():
		s.wake(&s.writer)
	default:
		s.watchShare() // it may have begun to wait for something else
	}
}

// OnDraining wakes only Close. Read and Write see the cause once every byte that
// arrived is there to be read.
func (s *Stream) OnDraining() {
	s.peerTimeout.stop()
	s.keepAlive.timer.stop()
	s.in.window.stop(inflowDraining)
	if s.tied() {
		s.drainTie()
	}
	s.wake(&s.closer)
}

// OnEnded does not wait for Close: an open stream never holds up a device.
func (s *Stream) OnEnded() {
	if s.backlog != nil {
		s.backlog.Abandoned(s)
		s.backlog = nil
	}
	s.out.end()
	if s.in.end(); s.tie != nil {
		s.endTie()
	}
	s.wakeAll()
}

// OnReleased logs a stream that has failed after its terms were agreed.
func (s *Stream) OnReleased() {
	s.mu.Lock()
	failed, cause := s.out.agreed() && s.qp.Cause().WorthLogging(s.in.finReceived), s.qp.Cause().Err()
	what := "connection failed"
	if !s.isBare() {
		what = "path failed"
	}
	s.mu.Unlock()
	if s.tie != nil {
		close(s.tie.released)
	}
	if failed {
		logging.Logger().Warn(what, "transport", s.transport, "device", s.qp.Attr().Name,
			"local", s.Names().Local.String(), "remote", s.Names().Remote.String(), "error", cause.Error())
	}
}
