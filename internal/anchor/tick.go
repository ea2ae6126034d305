package anchor

import (
	"bytes"
	"time"
)

const (
	// A connection with bytes under way looks at them on each tick. The first comes
	// after a shortTick, and so do those of a Write or Close that waits only for the
	// peer's process.
	shortTick, longTick = 25 * time.Millisecond, 125 * time.Millisecond
	// A path is silent once a question has had no answer for answerTicks. A pause
	// of this process, in which it could not hear, uses up only one.
	answerTicks = 3
)

// keepTicking follows anything that may have left bytes under way.
func (c *Conn) keepTicking() {
	if !c.ticking && c.hasWork() {
		c.startTick(shortTick)
	}
}

func (c *Conn) hasWork() bool {
	o := &c.out
	return !c.closing.done && (c.closing.closed || !o.Broken() && (o.Unsettled() || o.Logged() > 0 || o.stuck || c.awaitsVerdict()))
}

// awaitsVerdict reports whether ticks have yet to show how the path fares.
func (c *Conn) awaitsVerdict() bool {
	switch h := &c.health; {
	case c.path == nil:
		return false
	case c.anchor.failed:
		return h.asking && !c.local
	case h.silent:
		return h.unanswered < answerTicks
	default:
		return h.asking || !h.stopped.IsZero()
	}
}

func (c *Conn) startTick(after time.Duration) {
	if c.ticking = true; c.timer == nil {
		c.timer = time.AfterFunc(after, c.tick)
	} else {
		c.timer.Reset(after)
	}
}

func (c *Conn) tick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.done {
		return
	}
	c.trimLog()
	c.settle()
	progressed, next := c.watchPath()
	if c.closing.closed {
		c.watchClose(progressed, next)
	}
	c.advance()
	if c.out.Logged() > 0 {
		c.wantPath()
	} else {
		c.out.log = bytes.Buffer{}
	}
	if c.ticking = false; c.hasWork() {
		c.startTick(next)
	}
}

// watchPath finds out whether the path is silent, and when to look again.
func (c *Conn) watchPath() (progressed bool, next time.Duration) {
	status, h := c.checkPath(), &c.health
	progressed, h.progress = status.Progress != h.progress, status.Progress
	switch {
	case c.path == nil:
	case c.anchor.failed:
		if status.Asking || status.Waiting {
			c.doubtPath()
		}
	case h.silent:
		h.unanswered++
		if h.stalled = !c.local && (h.stalled || status.DeviceBusy && h.unanswered == answerTicks); h.stalled {
			c.wantPath()
		} else if h.unanswered > answerTicks {
			c.doubtPath()
		}
	case progressed || !status.Waiting && !status.Asking:
		h.unanswered = 0
	case h.unanswered < answerTicks:
		h.unanswered++
		c.path.Ask()
	default:
		c.suspect(CauseSilent, errSilent)
		if h.stalled = status.DeviceBusy && !c.local; h.stalled {
			h.notBefore = h.stalls.Fail(time.Now())
		}
	}
	closeWaits := c.closing.closed && !c.closing.orphaned && status.Waiting
	if !h.silent && (status.Draining || (status.Starved || closeWaits) && (c.local || !status.DeviceBusy)) {
		return progressed, shortTick
	}
	return progressed, longTick
}
