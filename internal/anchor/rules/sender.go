package rules

import "encoding/binary"

// A PathState is what a sender can expect of its path.
type PathState uint8

// The states.
const (
	PathGone PathState = iota
	// PathSilent may come back.
	PathSilent
	PathLive
)

// A SendStep is what a sender is to do next. Each names the method that reports it done.
type SendStep uint8

const (
	// Idle has nothing to do.
	Idle SendStep = iota
	// Recall takes the unacknowledged bytes back from the path: Recalled.
	Recall
	// Guard and Unguard say whether the process's exit resets the anchor: SetGuard.
	Guard
	Unguard
	// FinishAnchor sends TCP's FIN: FinishedAnchor.
	FinishAnchor
	// Seek moves to the path, and names First there: Sought.
	Seek
	// ProposeCut sends NextCut and at least one byte, of the log if it has any and
	// else of the Write: ProposedCut.
	ProposeCut
	// Resend gives the path up to Resendable bytes of the log: Resent.
	Resend
	// WritePath lets Writes go to the path, until Settled or Recalled: OpenedPath.
	WritePath
	// FinishPath sends the path's FIN: FinishedPath.
	FinishPath
	// WriteHeader writes Header to the anchor: WroteHeader.
	WriteHeader
	// Flush writes the log's last Unsent bytes to the anchor: Flushed.
	Flush
	// WriteAnchor writes the Write's bytes to the anchor: WroteAnchor.
	WriteAnchor
)

type cutState uint8

const (
	uncut cutState = iota
	cutProposed
	cutAgreed
)

// A Sender is the outgoing half of a connection. Its caller keeps the log: the
// last Logged bytes that were accepted. The path keeps what it was given until
// the peer has acknowledged it.
type Sender struct {
	// keeps says that bytes can be lost on their way, as between hosts. Those on the
	// anchor then stay in the log until TCP has delivered them, and a Write to the
	// path returns before its bytes are safe.
	keeps bool

	// The log runs from first to accepted. Both lag while the path takes Writes.
	first, accepted uint64

	// anchorNext is the offset that would continue the anchor's run, and position
	// counts the anchor's bytes, with the headerLeft that are still to be written.
	anchorNext, position uint64
	header               [HeaderSize]byte
	headerLeft           uint8
	cut                  cutState
	marker               byte

	path   PathState
	onPath bool
	// unsettled says that the path may hold bytes that are not acknowledged, and
	// exposed that no Write is waiting for them.
	unsettled, exposed bool
	// invited and uninvited each allow one seek on this path.
	invited, uninvited bool
	pathFinished       bool

	handover

	ended, anchorFinished, anchorFailed, guarded bool
}

// NewSender returns a sender with no path. keeps is false only where both
// carriers stay within one host.
func NewSender(keeps bool) Sender { return Sender{keeps: keeps} }

// Next returns the next step. writing says that a Write has bytes to give. A
// step that would block is asked for again later.
func (s *Sender) Next(writing bool) SendStep {
	anchorOpen := !s.anchorFailed && !s.anchorFinished
	switch guard := s.needsGuard(writing); {
	case s.onPath && s.path != PathLive:
		return Recall
	case anchorOpen && guard && !s.guarded:
		return Guard
	case anchorOpen && !guard && s.guarded:
		return Unguard
	case s.held && s.headerLeft > 0:
		return WriteHeader
	case s.held:
		return Idle
	case anchorOpen && s.ended && !s.AtRisk():
		return FinishAnchor
	case s.onPath:
		return s.nextOnPath(writing)
	case s.path == PathLive && s.maySeek() && s.wantsPath(writing):
		return Seek
	case !anchorOpen || s.Unsent() == 0 && !writing && !s.headerDue:
		return Idle
	case s.headerLeft > 0 || s.cut == cutAgreed:
		return WriteHeader
	case s.Unsent() > 0:
		return Flush
	}
	return WriteAnchor
}

func (s *Sender) nextOnPath(writing bool) SendStep {
	switch logged := s.Logged() > 0; {
	case (logged || writing) && s.cut == uncut && s.first == s.anchorNext:
		return ProposeCut
	case logged:
		return Resend
	case writing:
		return WritePath
	case s.ended && !s.pathFinished:
		return FinishPath
	}
	return Idle
}

// maySeek keeps a stream on the anchor until its reader has invited it off. One
// seek needs no invitation if it adds nothing to the anchor, or the anchor is dead.
func (s *Sender) maySeek() bool {
	return !s.pathFinished && (s.invited || s.uninvited && (s.anchorFailed || s.ended && !s.AtRisk()))
}

// wantsPath also holds for what the anchor has taken and may never deliver. After
// the anchor's failure, the seek's offset tells the reader of a gap.
func (s *Sender) wantsPath(writing bool) bool {
	return writing || s.Logged() > 0 || s.ended && s.keeps || s.anchorFailed
}

// AtRisk reports whether some byte is neither on the anchor nor known to have arrived.
func (s *Sender) AtRisk() bool { return s.Unsent() > 0 || s.unsettled && s.cut != uncut }

func (s *Sender) needsGuard(writing bool) bool {
	if s.keeps {
		return s.AtRisk() || writing && s.onPath
	}
	return s.Unsent() > 0 || s.unsettled && s.exposed
}

// Logged is the length of the log, and First the offset at which it starts.
func (s *Sender) Logged() int   { return int(s.accepted - s.first) }
func (s *Sender) First() uint64 { return s.first }

// Unsent is how many of the log's last bytes the anchor lacks.
func (s *Sender) Unsent() int {
	if s.cut == uncut {
		return int(s.accepted - s.anchorNext)
	}
	return s.Logged()
}

// Resendable stops short of the byte that needs a cut.
func (s *Sender) Resendable() int {
	if s.cut == uncut {
		return int(s.anchorNext - s.first)
	}
	return s.Logged()
}

func (s *Sender) Keeps() bool     { return s.keeps }
func (s *Sender) OnPath() bool    { return s.onPath }
func (s *Sender) Unsettled() bool { return s.unsettled }
func (s *Sender) Ended() bool     { return s.ended }
func (s *Sender) Guarded() bool   { return s.guarded }

// Broken reports that neither carrier is left.
func (s *Sender) Broken() bool { return s.anchorFailed && s.path == PathGone }

// End says that the program will write no more.
func (s *Sender) End() { s.ended, s.exposed = true, s.unsettled }

// FailAnchor says that the anchor will take and deliver nothing more.
func (s *Sender) FailAnchor() { s.anchorFailed, s.held = true, false }

// AddPath gives the sender a new path. It has recalled what the last one held.
func (s *Sender) AddPath() {
	s.path, s.invited, s.uninvited, s.pathFinished, s.pathVoid = PathLive, false, true, false, false
}

// SetPath says how the path fares. Only AddPath ends PathGone.
func (s *Sender) SetPath(state PathState) { s.path = state }

// Invite takes the reader's invitation.
func (s *Sender) Invite() { s.invited = true }

// Interrupted says that a Write has stopped waiting for the path.
func (s *Sender) Interrupted() { s.exposed = s.unsettled }

// Settled says that the path takes no more Writes, and that the peer has all
// that it was given, up to offset.
func (s *Sender) Settled(offset uint64) {
	s.first, s.accepted = offset, max(s.accepted, offset)
	s.unsettled, s.exposed = false, false
	if s.cut == cutProposed {
		s.cut = cutAgreed
	}
}

// Recalled says that the path was given the bytes up to offset, of which the
// last unacknowledged are in the log again.
func (s *Sender) Recalled(offset uint64, unacknowledged int) {
	acknowledged := offset - uint64(unacknowledged)
	s.first, s.accepted = acknowledged, max(s.accepted, offset)
	s.onPath, s.unsettled, s.exposed = false, false, false
	if s.cut == cutProposed && acknowledged > s.anchorNext {
		s.cut = cutAgreed
	} else if s.cut == cutProposed {
		s.cut = uncut
	}
}

// PathHasAll says that the peer has every byte that the path was ever given. A path
// that was finished can take no seek, so only this undoes a recall from it.
func (s *Sender) PathHasAll() {
	if s.keeps && s.pathFinished && !s.pathVoid && s.path == PathLive && !s.onPath && s.AtRisk() {
		s.first, s.cut, s.onPath = s.accepted, cutAgreed, true
	}
}

// Delivered drops from the log what TCP has delivered: all but the last
// unacknowledged bytes that were written to the anchor.
func (s *Sender) Delivered(unacknowledged int) {
	if !s.onPath && !s.held && s.cut == uncut && uint64(unacknowledged) < s.anchorNext-s.first {
		s.first = s.anchorNext - uint64(unacknowledged)
	}
}

func (s *Sender) SetGuard(on bool) { s.guarded = on }
func (s *Sender) FinishedAnchor()  { s.anchorFinished = true }
func (s *Sender) FinishedPath()    { s.pathFinished = true }
func (s *Sender) OpenedPath()      { s.unsettled = true }

func (s *Sender) Sought() {
	s.onPath, s.uninvited, s.invited, s.headerDue = true, s.uninvited && s.invited, false, false
}

// NextCut returns the cut to propose, given the byte that will follow it.
func (s *Sender) NextCut(next byte) Cut { return Cut{s.position, ^next} }

// ProposedCut says that n bytes followed cut on the path.
func (s *Sender) ProposedCut(cut Cut, n int) {
	s.cut, s.marker = cutProposed, cut.Marker
	if s.Logged() > 0 {
		s.Resent(n)
		return
	}
	s.accepted += uint64(n)
	s.first, s.unsettled = s.accepted, true
}

func (s *Sender) Resent(n int) {
	s.first += uint64(n)
	s.unsettled, s.exposed = true, true
}

// Header returns what the anchor needs before its next byte of data.
func (s *Sender) Header() []byte {
	if s.headerLeft == 0 {
		s.header[0] = s.marker
		binary.BigEndian.PutUint64(s.header[1:], s.first)
		s.headerLeft, s.position = HeaderSize, s.position+HeaderSize
		s.anchorNext, s.cut = s.first, uncut
	}
	return s.header[HeaderSize-s.headerLeft:]
}

func (s *Sender) WroteHeader(n int) {
	s.headerLeft -= uint8(n)
	s.headerDue = s.headerDue && s.headerLeft > 0
}

func (s *Sender) Flushed(n int) {
	s.anchorNext += uint64(n)
	s.position += uint64(n)
	if !s.keeps {
		s.first = s.anchorNext
	}
}

func (s *Sender) WroteAnchor(n int) {
	s.accepted += uint64(n)
	s.Flushed(n)
}
