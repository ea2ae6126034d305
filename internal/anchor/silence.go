package anchor

import (
	"time"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

const (
	// A path is silent once the peer's device has given no sign of life for deviceTime.
	// Nothing else tells a writer of a failure that was reported only at its reader's host.
	deviceTime = 2 * shortTick
	// It is silent too once the peer's process has left a question open for answerTime,
	// or for urgentTime while that holds up a Write or Close.
	answerTime, urgentTime = 3 * longTick, 3 * shortTick
	// Behind a window that has been shut for shutTime, a group has short ticks for
	// about maxShutWatched connections.
	shutTime, maxShutWatched = time.Second, 8
	// doubtPeriod is how often a connection that doubts its path asks whether it works.
	doubtPeriod = time.Second
)

// silence is what shows whether the newest path answers.
type silence struct {
	// silent says that the sender keeps off the path until it answers, and stalled that
	// its device is at fault, so that another path is wanted.
	silent, stalled bool
	// asking says that a question is open. asked is when a tick last raised one, and
	// doubted when the anchor's traffic did.
	asking         bool
	asked, doubted time.Time
	// stopped is when the path was first seen draining.
	stopped time.Time
	// notBefore keeps the sender off a path that has stalled.
	notBefore time.Time
	// progress and offset are the path's at the last tick.
	progress, offset uint64
	// These are how long it has been without an answer, a sign of life, and a byte posted.
	unanswered, unheard, shut time.Duration
	// falseAlarms counts the times that a device was taken for silent and was only slow,
	// and slowAt is when it last was slow.
	falseAlarms int
	slowAt      time.Time
}

// deviceLimit grows for a path that keeps being slow. One pause does not change it.
func (s *silence) deviceLimit() time.Duration {
	if time.Since(s.slowAt) > forgiveAfter {
		s.falseAlarms = 0
	}
	return min(deviceTime<<min(max(s.falseAlarms-1, 0), 8), answerTime)
}

// hear notes a sign of life, and reports whether it was slow to come.
func (s *silence) hear() (slow bool) {
	if slow, s.unheard = s.unheard >= deviceTime, 0; slow {
		s.slowAt = time.Now()
	}
	return slow
}

// endSilence follows the answer of a path that was silent. A lost packet is sent
// again only after the path has stalled, so a sooner answer was merely slow.
func (h *health) endSilence() {
	if h.stalled {
		h.notBefore = h.stalls.Fail(time.Now())
	} else if h.hear() {
		h.falseAlarms++
	}
	h.silent, h.stalled, h.unanswered, h.unheard = false, false, 0, 0
}

// awaitsVerdict reports whether ticks have yet to show how the path fares.
func (c *Conn) awaitsVerdict() bool {
	switch h := &c.health; {
	case c.path == nil:
		return false
	case c.anchor.failed:
		return h.asking && !c.local
	case h.silent:
		return h.unanswered < answerTime
	default:
		return h.asking || !h.stopped.IsZero()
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
		c.watchSilentPath(status)
	default:
		c.watchPeer(status, progressed)
		c.watchDevice(status)
	}
	if !h.silent && (status.Draining || c.isHeldUp(status) || c.listensClosely()) {
		return progressed, shortTick
	}
	return progressed, longTick
}

// listensClosely reports whether the next tick is to be short for the sake of watchDevice.
func (c *Conn) listensClosely() bool {
	h := &c.health
	if c.path == nil || c.local || c.anchor.failed {
		return false
	}
	return h.shut < shutTime || h.unheard > 0 || !c.closing.orphaned && c.group.spareTick()
}

// spareTick bounds what connections cost that wait for slow readers.
func (g *Group) spareTick() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if now := time.Now(); now.Sub(g.spareSince) >= longTick {
		g.spareSince, g.spareTicks = now, 0
	}
	g.spareTicks++
	return g.spareTicks <= maxShutWatched*int(longTick/shortTick)
}

// isHeldUp reports whether a Write or Close waits only for the peer's process.
func (c *Conn) isHeldUp(status stream.Status) bool {
	closeWaits := c.closing.closed && !c.closing.orphaned && status.Waiting
	return (status.Starved || closeWaits) && (c.local || !status.DeviceBusy)
}

func (c *Conn) watchPeer(status stream.Status, progressed bool) {
	switch h := &c.health; {
	case progressed || !status.Waiting && !status.Asking:
		h.unanswered = 0
	case h.unanswered > 0:
		if h.unanswered += c.tickLength; h.unanswered > answerTime || h.unanswered > urgentTime && c.isHeldUp(status) {
			c.suspect(CauseSilent, errSilent)
		}
	case h.shut < answerTime || time.Since(h.asked) >= 2*longTick: // a slow reader is seldom woken
		h.unanswered, h.asked = shortTick, time.Now() // a long tick's time came before the question
		c.path.Ask()
	}
}

func (c *Conn) watchDevice(status stream.Status) {
	h := &c.health
	if h.shut += c.tickLength; status.Offset != h.offset {
		h.shut, h.offset = 0, status.Offset
	}
	if c.local || h.silent || status.Draining || !status.Waiting && !status.Asking || c.path.Sound() {
		h.hear()
	} else if h.unheard += shortTick; h.unheard >= h.deviceLimit() {
		c.suspect(CauseSilent, errSilent)
	}
}

// watchSilentPath tells a device that has failed from a peer that is only stopped.
func (c *Conn) watchSilentPath(status stream.Status) {
	h := &c.health
	judged := h.unanswered >= answerTime
	h.unanswered += c.tickLength
	if h.stalled = !c.local && (h.stalled || status.DeviceBusy && !judged && h.unanswered >= answerTime); h.stalled {
		c.wantPath()
	} else if judged {
		c.doubtPath()
	}
}

// watchDrain gives a path that has stopped one short tick to say why, which may be
// only that the peer has closed. A device that is failing can take far longer.
func (c *Conn) watchDrain() {
	switch h := &c.health; {
	case h.silent || c.anchor.failed || c.closing.done:
	case h.stopped.IsZero():
		h.stopped = time.Now()
		c.startTick(shortTick)
	case time.Since(h.stopped) >= shortTick:
		c.suspect(CauseFailed, errStopped)
		h.stalled = !c.local
	}
}

// suspect takes the path for silent until it answers.
func (c *Conn) suspect(cause Cause, why error) {
	c.path.Ask()
	c.health.silent, c.health.unanswered = true, 0
	c.leavePath(cause, why)
}

// peerLeftPath follows the start of a new run on the anchor. What has failed the
// peer will fail this end too, which need not wait to find that out.
func (c *Conn) peerLeftPath() {
	if len(c.paths) == 1 && c.path != nil && !c.health.silent && !c.anchor.failed && !c.closing.closed {
		c.suspect(CauseSilent, errPeerMoved)
		c.advance()
	}
}

// doubtPath follows bytes on the anchor. They are the only sign that a reader
// gets if the path has failed in silence before the peer could use it. It also
// follows each tick that finds a question long unanswered.
func (c *Conn) doubtPath() {
	if h := &c.health; c.path != nil && !c.local && time.Since(h.doubted) > doubtPeriod {
		c.path.AskAgain()
		if h.asking, h.doubted = true, time.Now(); h.silent {
			h.unanswered = 0 // the device gets as long again
		}
		c.keepTicking()
	}
}
