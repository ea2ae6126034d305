package stream

import (
	"runtime"

	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/leaf/bubble"
)

// A Handle is a program's hold on a stream: rsock.Conn is one, under another
// name. The engine refers only to the stream, so the collector can tell when the
// program has dropped its handle.
type Handle struct{ stream *Stream }

// Stream returns the stream. Keep h reachable for as long as a call on it lasts.
func (h *Handle) Stream() *Stream { return h.stream }

// View returns a handle that does not own the stream.
func (s *Stream) View() *Handle { return &Handle{s} }

// HandOver returns the handle whose loss closes the stream.
func (s *Stream) HandOver() *Handle {
	h := s.View()
	// Cleanups run outside every bubble, and must not touch a bubble's timers.
	if !bubble.Inside() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.cleanup = runtime.AddCleanup(h, (*Stream).abandon, s)
	}
	return h
}

// abandon ends the loans, and closes the stream without waiting.
func (s *Stream) abandon() {
	s.qp.CatchUp()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.recallLoans(); s.closing.closed {
		return
	}
	if s.startClose(); s.qp.State() == queuepair.Open {
		s.orphan()
	}
}
