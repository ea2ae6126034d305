package stream

import (
	"errors"

	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// Notes are a second sequence of bytes on a tied stream, between the two ends'
// connections. They need no window, and go on after FIN.

// maxNotes bounds the bytes that wait for TakeNotes, and maxEarlyNotes those that come before Tie.
const maxNotes, maxEarlyNotes = 32 << 20, 256

func (s *Stream) takeNote(payload []byte) error {
	t := s.tie
	if size := len(t.notes) + len(payload); size > maxNotes || size > maxEarlyNotes && !s.tied() {
		return errors.New("too many notes")
	}
	t.notes = append(t.notes, payload...)
	t.notify()
	return nil
}

// TakeNotes returns the bytes that have come since the last call.
func (s *Stream) TakeNotes() (notes []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	notes, s.tie.notes = s.tie.notes, nil
	return notes
}

// TryNote sends as much of p as there is room for now. If that is not all, more room is news.
func (s *Stream) TryNote(p []byte) (n int) {
	s.mu.Lock()
	defer s.unlockAfterWrite()
	if s.out.coalesced != nil && s.out.canPost() {
		s.out.sendCoalesced()
	}
	for n < len(p) && !s.out.disconnect && s.hasSpareRoom() {
		part := p[n:min(len(p), n+min(s.out.maxShort, sizing.MaxInline-wire.HeaderSize))]
		s.out.sendMark(msgNote, part)
		n += len(part)
	}
	if n < len(p) {
		s.ask()
	}
	return n
}
