package anchor

import (
	"time"
)

// These are the waits of a closed connection. Ticks use up their patience.

// awaitSafety reports false if patience runs out with bytes at risk.
func (c *Conn) awaitSafety() bool {
	for {
		c.settle()
		switch c.steps(false); {
		case !c.out.AtRisk() && !c.out.Held() || c.out.Broken(): // a hold may end with bytes given back
			return true
		case c.closing.patience <= 0 && c.out.Held():
			c.out.Lapse()
			continue
		case c.closing.patience <= 0 || c.closing.orphaned && c.closing.unread:
			return false
		case c.out.Unsettled() && c.out.Logged() == 0:
			path := c.path
			c.mu.Unlock()
			waited := path.AwaitAcknowledgement()
			if c.mu.Lock(); waited || !c.out.Unsettled() {
				continue
			}
		}
		c.awaitNews()
	}
}

func (c *Conn) awaitWhile(pending func() bool) {
	for pending() && c.closing.patience > 0 {
		c.awaitNews()
		c.closing.reset = c.closing.unread
	}
}

// awaitNews goes on dropping duplicates, for which the peer's own Close may be waiting.
func (c *Conn) awaitNews() {
	c.wait(c.settled, time.Time{})
	c.mu.Unlock()
	c.readers.Lock()
	defer c.readers.Unlock()
	c.mu.Lock()
	c.closing.unread = c.closing.unread || c.hasUnread()
}

// resending reports whether the path has yet to be given the end of the stream,
// which the anchor has taken and may never deliver.
func (c *Conn) resending() bool {
	if c.local || c.path == nil || c.closing.reset || c.health.peerClosed || c.out.allOnPath() {
		return false
	}
	return c.anchor.failed || !c.health.silent && c.socket.Unacknowledged() > 0
}

// lingering reports whether the peer may lack some byte that a carrier can still bring.
func (c *Conn) lingering() bool {
	pathHasDelivered := !c.local && c.out.allOnPath() && !c.out.Unsettled()
	return c.resending() || !c.closing.reset && !c.anchor.failed && !pathHasDelivered && c.socket.Unacknowledged() > 0
}

// awaitNoDuplicates lets the process exit while only its socket has some of the
// bytes. A duplicate that came after that would draw a reset, and cut them short.
func (c *Conn) awaitNoDuplicates() {
	c.path.AskAnew()
	c.health.asking = true
	c.awaitWhile(func() bool { return (c.health.asking || c.in.anchorLags) && c.resending() && !c.anchor.failed })
}

// watchClose follows each tick.
func (c *Conn) watchClose(progressed bool) {
	cl := &c.closing
	flushed := cl.flushed != c.counts.anchorSent
	progressed, cl.flushed = progressed && !c.out.stuck || flushed, c.counts.anchorSent
	if progressed && cl.renewTo > 0 {
		cl.patience = cl.renewTo
	} else if cl.ticked {
		cl.patience -= c.tickLength
	}
	// A reader that leaves the window shut gets the rest as it would on TCP. Once
	// the anchor takes no more, the reader's next invitation brings the path back.
	cl.avoidsPath = cl.avoidsPath && flushed || c.out.stuck && cl.ticked && c.out.AtRisk()
	if cl.ticked = true; cl.patience <= 0 && c.path != nil {
		c.path.Divert()
	}
}
