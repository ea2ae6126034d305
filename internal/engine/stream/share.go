package stream

import (
	"time"

	"github.com/rsock-go/rnet/internal/engine/wire"
)

// A writer that its share holds back waits for as long as the peer's process answers.
// One that is stopped cannot give more, and a TCP connection's Write would not wait for
// it. So after a patience the writer may use all its credits, and RNR retry holds what
// finds no receive. An emulated device's queue can take seconds to drain.
const waryPatience, firmPatience, emulatedPatience = 40 * time.Millisecond, 200 * time.Millisecond, 5 * time.Second

// shortBurst is how many bytes may go, in any number of messages, before a wary share holds.
const shortBurst = 32 << 10

// OnShare has the peer told of its share, at once if that is lower or has another grip.
func (s *Stream) OnShare() {
	s.out.restateShare()
	s.out.advance()
}

// restateShare follows a call that may have changed the queue pair's share.
func (s *sender) restateShare() {
	s.share.Set(s.qp.Share())
	grip := s.statedGrip()
	s.gripOwed = (s.gripOwed || grip != s.grip) && s.statedShare() != 0
	if s.grip = grip; grip == wire.Firm {
		s.incoming.setFirmShare(s.qp.Share() * s.maxPayload)
	} else {
		s.incoming.setFirmShare(0)
	}
}

// statedGrip is the grip as a header has it: zero beside a share of all credits.
func (s *sender) statedGrip() wire.Grip {
	if s.statedShare() == 0 {
		return 0
	}
	return s.qp.Grip()
}

// hasCredit reports whether the credits and the share allow a message of data.
func (s *sender) hasCredit() bool { return s.credits.Spare() > 0 || s.mayPassShare() }

func (s *sender) mayPassShare() bool {
	short := s.peerGrip != wire.Firm && int(s.burst) < min(shortBurst, 2*s.maxPayload)
	return (short || s.peerGrip == wire.Loose) && s.credits.Unreserved() > 0
}

func (s *sender) heldByShare() bool {
	return !s.hasCredit() && s.credits.Unreserved() > 0 && s.takesData()
}

// watchShare bounds a writer's wait, if that is for the share.
func (s *Stream) watchShare() {
	if !s.peerTimeout.pending() && s.out.heldByShare() {
		s.peerTimeout.start(s.out.sharePatience())
	}
}

func (s *sender) sharePatience() time.Duration {
	switch {
	case s.qp.Attr().Emulated:
		return emulatedPatience
	case s.peerGrip == wire.Firm:
		return firmPatience
	}
	return waryPatience
}

// checkShare is checkPeer from the handshake until Close. The peer's next message
// ends what it allows.
func (s *Stream) checkShare() {
	s.peerTimeout.period = s.out.sharePatience() / peerChecks // the grip may have changed
	if s.out.heldByShare() && !s.peerTimeout.extend() {
		s.out.credits.KeepTo(0)
		s.OnCompletions(false)
	}
}
