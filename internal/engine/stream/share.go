package stream

import "time"

// A writer keeps to its share for as long as the peer's process answers. One that
// is stopped cannot give more, and a TCP connection's Write would not wait for it.
// So after sharePatience the writer may use all its credits, and RNR retry holds
// what finds no receive. An emulated device's queue can take seconds to drain.
const sharePatience, emulatedSharePatience = 200 * time.Millisecond, 5 * time.Second

// OnShare has the peer told of its share, at once if that is lower.
func (s *Stream) OnShare() {
	s.out.share.Set(s.qp.Share())
	s.out.advance()
}

// watchShare precedes a writer's wait.
func (s *Stream) watchShare() {
	if s.peerTimeout.pending() || !s.out.heldByShare() {
		return
	}
	if s.qp.Attr().Emulated {
		s.peerTimeout.start(emulatedSharePatience)
	} else {
		s.peerTimeout.start(sharePatience)
	}
}

// checkShare is checkPeer from the handshake until Close. The peer's next message
// ends what it allows.
func (s *Stream) checkShare() {
	if s.out.heldByShare() && !s.peerTimeout.extend() {
		s.out.credits.KeepTo(0)
		s.OnCompletions(false)
	}
}

func (s *sender) heldByShare() bool {
	return s.credits.Spare() == 0 && s.credits.Unreserved() > 0 && s.takesData()
}
