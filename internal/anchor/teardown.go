package anchor

import (
	"bytes"
	"slices"
	"time"
)

// A socket that waits for its last acknowledgement is looked at on each event,
// and after pauses that double from firstPoll to maxPoll.
const firstPoll, maxPoll = 20 * time.Millisecond, time.Second

// closeCarriers releases c.mu while it waits for the paths.
func (c *Conn) closeCarriers() {
	reset := c.closing.reset || c.out.AtRisk()
	endsOnPath, paths, newest := c.out.allOnPath(), slices.Clone(c.paths), c.path
	if c.stopSending(); reset {
		c.closeSocket(true)
	}
	if c.health.silent && !c.anchor.failed {
		newest = nil
	}
	c.mu.Unlock()
	delivered := false
	for _, path := range paths {
		if path == newest && !reset {
			delivered = path.Leave() && endsOnPath
		} else {
			path.Reset()
		}
	}
	c.mu.Lock()
	c.addToSums()
	if c.handover.detached && c.group.OnPlain != nil {
		_ = c.socket.Control(func(fd uintptr) { c.group.OnPlain(fd, c.transport) })
	}
	c.group.remove(c)
	if !delivered && c.mayGetDuplicates() && c.undelivered() {
		go c.outlastDuplicates()
	} else {
		c.closeSocket(false)
	}
}

// stopSending drops the log. The sender's rules still count it, so from now on they take
// no step and hear nothing of the path.
func (c *Conn) stopSending() {
	if c.closing.done, c.out.log = true, (bytes.Buffer{}); c.timer != nil {
		c.timer.Stop()
	}
}

// mayGetDuplicates reports whether the peer may doubt what its path has delivered.
// Within a host it does so only when a path ends. A peer that has used its path may
// also send a header, which matters only to bytes beside the FIN.
func (c *Conn) mayGetDuplicates() bool {
	if c.handover.detached || c.anchor.closed {
		return false
	}
	return c.counts.lostPath || c.counts.hadPath && !c.local || c.in.hadCut && c.socket.Unacknowledged() > 1
}

// undelivered reports whether the anchor still holds the peer's last bytes, or the FIN.
func (c *Conn) undelivered() bool {
	return !c.anchor.failed && !c.anchor.finished && c.socket.Unacknowledged() > 0
}

// outlastDuplicates keeps the socket while the peer may send again what its path
// has delivered. That would draw a reset from a closed socket, and cut our own bytes short.
func (c *Conn) outlastDuplicates() {
	for end, poll := time.Now().Add(orphanTimeout), firstPoll; ; poll = min(2*poll, maxPoll) {
		c.readers.Lock()
		c.mu.Lock()
		unread := c.hasUnread()
		c.readers.Unlock()
		if unread || expired(end) || !c.undelivered() {
			c.closeSocket(unread)
			c.mu.Unlock()
			return
		}
		c.wait(c.settled, time.Now().Add(poll))
		c.mu.Unlock()
	}
}

func (c *Conn) closeSocket(reset bool) {
	if c.anchor.closed {
		return
	}
	c.out.FailAnchor()
	if c.anchor.closed = true; reset {
		c.readyReset()
	}
	c.mu.Unlock()
	defer c.mu.Lock()
	_ = c.socket.Close() // the descriptor is gone whatever it says
}
