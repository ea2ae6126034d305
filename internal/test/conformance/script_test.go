//go:build linux

package conformance

import (
	"fmt"
	"math/rand/v2"
)

// An action is a call, or a short run of calls, that ends by itself.
type action string

const (
	actWrite         action = "write"
	actWriteUntilErr action = "write until it fails"
	actRead          action = "read"
	actReadBriefly   action = "read with a near deadline"
	actReadToEnd     action = "read whatever is left"
	actReadDeadline  action = "set read deadline"
	actWriteDeadline action = "set write deadline"
	actCloseWrite    action = "close write"
	actClose         action = "close"
)

type step struct {
	end    int
	action action
	size   int
	// expired says whether a deadline is put in the past, or lifted.
	expired bool
}

func (s step) String() string {
	return fmt.Sprintf("end %d: %s (size %d, expired %t)", s.end, s.action, s.size, s.expired)
}

// maxUnread fits in every transport's buffers, so no scripted Write blocks.
const maxUnread = 48 << 10

// endState is what the script's author tracks to leave out every step whose
// outcome on TCP depends on timing. It predicts no outcome.
type endState struct {
	unread                    int
	readExpired, writeExpired bool
	writeClosed, closed       bool
	// torn means that a reset may cut this end's input short.
	torn bool
}

func newScript(seed uint64) []step {
	random := rand.New(rand.NewPCG(seed, 0))
	var ends [2]endState
	var script []step
	for len(script) < 60 {
		s := step{end: random.IntN(2), size: random.IntN(1 << random.IntN(16)), expired: random.IntN(4) == 0}
		self, peer := &ends[s.end], &ends[1-s.end]
		// Closing grows likelier as the script goes on.
		switch roll := random.IntN(94 + len(script)/4); {
		case roll < 38:
			s.action = planWrite(s.size, self, peer)
		case roll < 78:
			s.action, s.size = planRead(s.size, self, peer)
		case roll < 86:
			s.action, self.readExpired = actReadDeadline, s.expired
		case roll < 94:
			s.action, self.writeExpired = actWriteDeadline, s.expired
		case roll%2 == 0:
			s.action = planCloseWrite(self, peer)
		default:
			peer.torn = peer.torn || !self.closed && self.unread > 0
			s.action, self.closed = actClose, true
		}
		if s.action != "" {
			script = append(script, s)
		}
	}
	return script
}

func planWrite(size int, self, peer *endState) action {
	switch {
	case self.closed || self.writeExpired:
		return actWrite
	case peer.closed:
		self.torn = self.torn || self.unread > 0
		return actWriteUntilErr
	case self.writeClosed:
		return actWrite
	case peer.unread+size > maxUnread:
		return ""
	}
	peer.unread += size
	return actWrite
}

func planRead(size int, self, peer *endState) (action, int) {
	switch {
	case self.closed || self.readExpired || size == 0:
		return actRead, size
	case self.torn:
		return actReadToEnd, 0
	case self.unread > 0:
		size = min(size, self.unread)
		self.unread -= size
		return actRead, size
	case peer.closed || peer.writeClosed:
		return actRead, size
	}
	return actReadBriefly, size
}

func planCloseWrite(self, peer *endState) action {
	// The kernel says ENOTCONN once it has forgotten the connection.
	if !self.closed && (peer.closed || self.writeClosed && peer.writeClosed) {
		return ""
	}
	self.writeClosed = true
	return actCloseWrite
}
