package rules

import "slices"

// These are the rules for giving the socket to a program that knows nothing of paths.
// A run may start at any offset that its reader has reached, since duplicates are
// dropped. So a reader can give bytes back, and have them again on the anchor.

// blindMarker is that of a cut whose next byte is not known. No UTF-8 text has it.
const blindMarker = 0xf7

type handover struct {
	// held keeps the anchor as it is, while the peer decides where the next run starts.
	held bool
	// headerDue starts the next run though it has no byte yet.
	headerDue bool
	// pathVoid says that the peer may have dropped what this path brought.
	pathVoid bool
	// blind says that the peer may expect blindMarker at blindAt, as the start of a header.
	blind   bool
	blindAt uint64
}

// Uncut reports whether the anchor's run goes on, so that it has or will get every byte.
func (s *Sender) Uncut() bool { return s.cut == uncut }

// Plain reports whether anybody may write the stream's next bytes to the anchor.
func (s *Sender) Plain() bool {
	return s.anchorFinished || !s.onPath && !s.held && s.cut == uncut && s.headerLeft == 0 && s.Unsent() == 0
}

// BeginRun has a sender that is off the path write the header that it owes, if any.
func (s *Sender) BeginRun() { s.headerDue = !s.onPath && (s.cut == cutAgreed || s.headerLeft > 0) }

// VoidPath says that the path's acknowledgements will no longer undo a recall.
func (s *Sender) VoidPath() { s.pathVoid = true }

// CanHold reports whether the anchor can take another run.
func (s *Sender) CanHold() bool { return !s.anchorFinished && !s.anchorFailed }

// Hold stops a sender that is off the path, and returns the cut where its next run would
// start. unsent are the bytes that the anchor lacks. Resume, Release or Lapse follows.
func (s *Sender) Hold(unsent []byte) Cut {
	switch s.held = true; {
	case s.cut != uncut:
	case len(unsent) > 0:
		s.marker = ^unsent[0]
	default:
		s.marker = blindMarker
	}
	return Cut{s.position, s.marker}
}

func (s *Sender) Held() bool { return s.held }

// Resume starts the next run at offset. The peer has given back the returned bytes
// before the log, which its caller puts there. It reports false if they do not fit.
func (s *Sender) Resume(offset uint64, returned int) bool {
	if s.headerLeft > 0 || offset > s.accepted || uint64(returned) != s.first-min(offset, s.first) {
		return false
	}
	s.first, s.cut, s.held, s.headerDue = offset, cutAgreed, false, true
	return true
}

// Release ends a hold whose cut the peer has not taken.
func (s *Sender) Release() { s.held = false }

// Lapse ends a hold that has had no answer.
func (s *Sender) Lapse() {
	if s.held && s.cut == uncut && s.Unsent() == 0 {
		s.blind, s.blindAt = true, s.position
	}
	s.held = false
}

// Doubt returns a byte that must not be the anchor's next, if there is one.
func (s *Sender) Doubt() (marker byte, doubted bool) {
	return blindMarker, s.blind && s.blindAt == s.position
}

// Written counts the bytes that the anchor has been given.
func (s *Sender) Written() uint64 { return s.position - uint64(s.headerLeft) }

// WroteElsewhere says that somebody else has written n bytes to the anchor of a
// sender that was off the path. It reports false if they have spoiled the stream.
func (s *Sender) WroteElsewhere(n uint64) bool {
	ok := s.cut == uncut && s.headerLeft == 0 && s.Unsent() == 0
	s.position += n
	if ok {
		s.anchorNext += n
		s.first, s.accepted = s.anchorNext, s.anchorNext
	}
	return ok
}

// Accept adds n bytes to the log of a sender that is off the path.
func (s *Sender) Accept(n int) { s.accepted += uint64(n) }

// StopKeeping empties the log of a plain sender that will have no other path.
func (s *Sender) StopKeeping() { s.keeps, s.first = false, s.accepted }

// Offset is that of the next byte, and Position counts the bytes taken from the anchor.
func (r *Receiver) Offset() uint64   { return r.next }
func (r *Receiver) Position() uint64 { return r.position }

// Invited reports whether the sender may use this path, or has.
func (r *Receiver) Invited() bool { return r.invited || r.sought }

// uncut reports whether no header is known to lie ahead on the anchor.
func (r *Receiver) uncut() bool {
	return r.headerLeft == 0 && (len(r.cuts) == 0 || r.cuts[len(r.cuts)-1].Position < r.position)
}

// Plain reports whether the anchor's next bytes are the stream's, unless a new cut comes.
func (r *Receiver) Plain() bool { return r.uncut() && r.anchorNext == r.next }

// HeaderEnd returns the position after the header that may be the anchor's next bytes.
func (r *Receiver) HeaderEnd() (position uint64, ok bool) {
	if r.headerLeft > 0 {
		return r.position + uint64(r.headerLeft), true
	}
	return r.position + HeaderSize, slices.ContainsFunc(r.cuts, func(cut Cut) bool { return cut.Position == r.position })
}

// CanRewind reports whether the anchor's run has yet to bring the last n bytes taken, and all after them.
func (r *Receiver) CanRewind(n int) bool { return r.uncut() && r.anchorNext+uint64(n) <= r.next }

// Rewind goes back by a count that CanRewind allows.
func (r *Receiver) Rewind(n int) { r.next -= uint64(n) }
