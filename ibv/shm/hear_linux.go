package shm

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/internal/limit"
)

// The messages of one byte that follow the rendezvous on a link's socket.
const (
	ringMessage byte = iota
	// wireMessage carries a wire for the sender's CQ bell.
	wireMessage
)

// hearBatch bounds the messages that are read before the bells are looked at again.
const hearBatch = 64

// watchSocket has the provider's watcher tell the link of each message.
func (l *link) watchSocket() (err error) {
	if closed := l.socket.file.Raw.Control(func(fd uintptr) {
		l.socket.unwatch, err = l.provider.watcher.Add(int(fd), unix.EPOLLIN|unix.EPOLLRDHUP, l.onReadable)
	}); closed != nil {
		return io.EOF
	}
	if err != nil && !outOfDescriptors(err) {
		return epollWatches.Reached(err)
	}
	return limit.ExplainDescriptors(err)
}

// onReadable starts the ring's work last, so that it runs ahead of the emptying of the socket.
func (l *link) onReadable(uint32) {
	l.hearing.kick()
	l.withResources(l.answerBells)
}

// hear empties the link's socket. It is apart from serve, so that a slow event handler
// holds up no completion.
func (l *link) hear() {
	left := hearBatch
	for left > 0 && l.takeMessage() {
		left--
	}
	l.answerBells() // a ring that found the socket full has been counted by now
	if left == 0 {
		l.hearing.kick()
	}
}

func (l *link) answerBells() {
	if l.controlBell.rang() {
		l.service.kick()
	}
	if l.cqBell.rang() {
		l.cqBell.wake()
	}
}

// takeMessage acts on a message, and says whether there may be another.
func (l *link) takeMessage() bool {
	switch l.rings.skip(l.socket) {
	case foundRing:
		return true
	case foundNothing:
		return false
	case foundOther:
	}
	message, fds, err := l.socket.receive()
	defer closePassed(fds)
	switch {
	case outOfDescriptors(err): // no room for a wire
		return true
	case errors.Is(err, io.EOF):
		l.end(nil)
	case err != nil:
		l.end(err)
	case len(message) == 1 && message[0] == ringMessage && len(fds) == 0: // it came with credentials
		return true
	case len(message) == 1 && message[0] == wireMessage && len(fds) == 1:
		if err := l.peerCQ.takeWire(fds[0]); err != nil {
			l.end(err)
		}
	default:
		l.end(lateRefusal(message))
	}
	return !l.ended()
}

// lateRefusal is the reason of a listener that failed after the dialer had finished.
func lateRefusal(message []byte) error {
	if _, err := parseWelcome(message, allVersions); err != nil {
		return err
	}
	return violation("it sent a second hello")
}

type finding uint8

const (
	foundNothing finding = iota
	foundRing
	// foundOther is anything that receive returns at once.
	foundOther
)

// A ringSkipper takes the next message of a socket if that is a plain ring.
type ringSkipper struct {
	found finding
	// look is bound once, so that skip allocates nothing.
	look func(socket uintptr)
}

func (r *ringSkipper) skip(s *socket) finding {
	if r.look == nil {
		r.look = r.lookAt
	}
	r.found = foundOther
	_ = s.file.Raw.Control(r.look)
	return r.found
}

func (r *ringSkipper) lookAt(socket uintptr) {
	var message [2]byte
	switch n, more, errno := peek(socket, message[:]); {
	case errno == unix.EAGAIN:
		r.found = foundNothing
	case errno == unix.ECONNRESET: // the peer left rings unread, and its last words come next
		r.found = foundRing
	case n == 1 && message[0] == ringMessage && !more:
		skip(socket, message[:])
		r.found = foundRing
	}
}
