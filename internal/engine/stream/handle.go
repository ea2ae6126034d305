package stream

import (
	"runtime"

	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/relay"
	"github.com/rsock-go/rnet/internal/leaf/bubble"
)

// A Handle is a program's hold on a stream: rsock.Conn is one, under another
// name. The engine refers only to the stream, so the collector can tell when the
// program has dropped its handle.
type Handle struct {
	stream *Stream
	relayEnd
}

// relayEnd is embedded under a name that rsock.Conn does not export.
type relayEnd = relay.End

// Stream returns the stream. Keep h reachable for as long as a call on it lasts.
func (h *Handle) Stream() *Stream { return h.stream }

// View returns a handle that does not own the stream.
func (s *Stream) View() *Handle {
	h := &Handle{stream: s}
	h.relayEnd = relay.NewEnd(h, copyBuffers{s})
	return h
}

// HandOver returns the handle whose loss closes the stream.
func (s *Stream) HandOver() *Handle {
	h := s.View()
	s.mu.Lock()
	defer s.mu.Unlock()
	// Cleanups run outside every bubble, and must not touch a bubble's timers.
	if s.closing.handedOver = true; !bubble.Inside() {
		s.cleanup = runtime.AddCleanup(h, (*Stream).abandon, s)
	}
	return h
}

// IsBare reports whether the stream is a whole connection, and not the
// negotiation's or an anchor's.
func (s *Stream) IsBare() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.isBare()
}

// IsHeld reports whether the stream is a whole connection that the program has been
// given and has not closed.
func (s *Stream) IsHeld() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.closing.handedOver && !s.closing.closed
}

func (s *Stream) isBare() bool { return s.tie == nil || s.closing.handedOver }

// abandon ends the loans, and closes the stream without waiting.
func (s *Stream) abandon() {
	s.qp.CatchUp()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.recallLoans()
	s.closeAlone()
}

// closeAlone closes the stream, unless the program has, and leaves it to go on alone.
func (s *Stream) closeAlone() {
	if s.closing.closed {
		return
	}
	if s.startClose(); s.qp.State() == queuepair.Open {
		s.orphan()
	}
}
