package anchor

import (
	"slices"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stats"
	"github.com/rsock-go/rnet/rsock"
)

// counts outlive a connection's paths.
type counts struct {
	// past sums the paths that have been dropped.
	past stats.Counters
	// anchorSent includes bytes that a path was given too, and duplicates are those
	// that a path brought after the anchor had.
	anchorSent, anchorReceived, duplicates uint64
	// anchorTaken counts the bytes that have gone from the socket to the stash.
	anchorTaken uint64
	// summedSent and summedReceived are the parts of anchorSent and anchorReceived that the group has.
	summedSent, summedReceived uint64

	moves             uint64
	lastMove          string
	hadPath, lostPath bool
	// peer is that of the newest path, if hadPath.
	peer ibv.Process
}

// intake counts the bytes that the program has read, and those that have arrived.
// Both carriers may bring a byte, and two paths may.
func (c *Conn) intake() (read, received uint64) {
	read = c.counts.anchorReceived + c.counts.past.BytesReceived - c.counts.duplicates
	for _, path := range c.paths {
		taken, reached := path.Intake()
		read, received = read+taken, max(received, reached)
	}
	return read, max(read, received)
}

// sent counts the bytes that the program has written.
func (c *Conn) sent() uint64 {
	sent := c.out.First() + uint64(c.out.Logged())
	if c.out.OnPath() {
		return max(sent, c.path.Offset())
	}
	return sent
}

// Stats describes the connection and its newest path. It works after Close too.
func (c *Conn) Stats() rsock.ConnStats {
	c.mu.Lock()
	counts, paths, onPath := c.counts, slices.Clone(c.paths), c.out.OnPath()
	sent, waiting := c.sent(), c.out.Unsent()
	if onPath {
		waiting = c.out.Logged()
	}
	read, received := c.intake()
	c.mu.Unlock()

	var s rsock.ConnStats
	for _, path := range paths { // an adapter may take a system call for each
		s = (*rsock.Conn)(path.View()).Stats()
		counts.past.Add(stats.Counters(s.Counters))
	}
	s.Counters, s.Unread = rsock.Counters(counts.past), int(received-read)
	if s.PeerPID, s.PeerUID = counts.peer.PID, counts.peer.UID; !counts.hadPath {
		s.PeerUID = -1
	}
	s.BytesSent, s.BytesReceived, s.Undelivered = sent, received, s.Undelivered+waiting
	s.TCPBytesSent, s.TCPBytesReceived, s.Moves, s.LastMove = counts.anchorSent, counts.anchorReceived, counts.moves, counts.lastMove
	s.Local, s.Remote, s.Started = c.names.Local.String(), c.names.Remote.String(), c.started
	if s.Network, s.Carrier = "tcp", "tcp"; c.OnPath() {
		s.Network = c.transport
	}
	if onPath {
		s.Carrier = c.transport
	}
	return s
}
