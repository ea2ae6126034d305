package rsock

import (
	"time"

	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

const (
	firstWindow = 256 << 10
	maxWindow   = 4 << 20
	minWindow   = 4 << 10
	// pressedWindow is all that a window reopens to while the stack's unread
	// bytes are over their limit.
	pressedWindow = 16 << 10

	// A window that has grown, or that holds the peer back, is looked at every
	// windowPeriod. It shrinks when idleLooks go by before half of it has been
	// used, or one look if half of a budget is taken.
	windowPeriod, idleLooks = 50 * time.Millisecond, 20
	// refusedPeriod is how often a window that found no budget asks again.
	refusedPeriod = 2 * time.Second
)

// A windowTuner sizes the receive window. It grows only when it has held the
// peer back: for speed if the reader keeps up, and otherwise to stand in for
// the kernel's buffers, on which programs that write before they read rely.
type windowTuner struct {
	size  int
	fixed bool
	// grown is what the stream holds of the stack's two budgets for windows, and
	// stalled the second one's part in that.
	grown, stalled int
	// carried counts the bytes that arrived since the size last changed, and
	// limiting says that the peer has run out of window meanwhile.
	carried  int
	limiting bool
	// retracting says that the peer has yet to answer a wire.Retract.
	retracting bool

	timer *time.Timer
	// watched says that the timer is pending.
	watched bool
	// read says that the program has read since the last look.
	read bool
	// idle counts the looks since half of the window was last used, and trickle
	// the bytes that arrived meanwhile.
	idle, trickle int
}

func (t *windowTuner) init(readBuffer int) {
	t.size = firstWindow
	if readBuffer > 0 {
		t.fix(readBuffer)
	}
}

func (t *windowTuner) fix(size int) {
	t.size, t.fixed = min(max(size, minWindow), credits.MaxWindow), true
}

// base is the part of the window that takes nothing from the budget.
func (t *windowTuner) base() int {
	if t.fixed {
		return max(t.size, firstWindow)
	}
	return firstWindow
}

func (c *stream) windowSize() int {
	if c.inbox.memory.spent() {
		return min(c.window.size, pressedWindow)
	}
	return c.window.size
}

// receiving reports whether more bytes may come for the program.
func (c *stream) receiving() bool { return !c.finReceived && !c.closed && c.phase <= phaseOpen }

func (c *stream) windowUpdateDue() bool {
	return c.receiving() && c.recvWindow.UpdateDue(c.windowSize())
}

func (c *stream) windowMayGrow() bool {
	return !c.window.fixed && c.window.size < maxWindow && c.receiving()
}

// peerWaitsForRead reports whether only growth or a Read can let the peer go on.
func (c *stream) peerWaitsForRead() bool {
	return c.recvWindow.Promised() == 0 && c.windowMayGrow() && !c.windowUpdateDue()
}

// windowUsed hears of n bytes from the peer. The caller goes on to advance.
func (c *stream) windowUsed(n int, blocked bool) {
	t := &c.window
	t.carried, t.trickle = min(t.carried+n, t.size), min(t.trickle+n, t.size)
	full := c.recvWindow.Promised() == 0
	if (blocked || full) && t.carried >= t.size/2 {
		t.limiting = true
	}
	waits := full && c.peerWaitsForRead()
	if budget := &c.device.stack.grown; waits && !c.reading {
		// The reader may only be between calls. The next look will tell.
		c.growWindow(budget, budget.limit/2)
	}
	if waits || t.grown > 0 {
		c.watchWindow(windowPeriod)
	}
}

// consumed reopens the window by n bytes that the application took.
func (c *stream) consumed(n int) {
	again := min(n, c.readTwice)
	c.readTwice -= again
	c.recvWindow.Consumed(n - again)
	t := &c.window
	t.read = true
	if t.limiting && c.recvWindow.Unread() <= t.size/2 && c.windowMayGrow() {
		t.limiting = false
		c.growWindow(&c.device.stack.grown, c.device.stack.grown.limit)
	}
	if t.grown > 0 {
		c.trimWindow()
		c.watchWindow(windowPeriod)
	}
	if c.windowUpdateDue() {
		c.advance()
	}
}

// growWindow makes the window four times as large, or else twice, unless more
// than most of the budget would then be taken.
func (c *stream) growWindow(from *budget, most int64) bool {
	t := &c.window
	for _, factor := range [...]int{4, 2} {
		size := min(factor*t.size, maxWindow)
		more := max(size-firstWindow-t.grown, 0)
		if c.inbox.memory.spent() || !from.takeWithin(more, most) {
			continue
		}
		t.size, t.grown = size, t.grown+more
		t.limiting, t.carried, t.idle = false, 0, -1
		if from == &c.device.stack.stalled {
			t.stalled += more
		}
		return true
	}
	return false
}

// trimWindow gives back the budget that neither unread bytes nor a promise needs.
func (c *stream) trimWindow() {
	t, needed := &c.window, c.recvWindow.Unread()
	switch {
	case c.closed:
		needed = 0
	case c.receiving() || c.phase == phaseEnding:
		needed = max(needed+c.recvWindow.Expected(), t.size)
	}
	if spare := t.grown - max(needed-t.base(), 0); spare > 0 {
		stalled := min(spare, t.stalled)
		c.device.stack.stalled.give(stalled)
		c.device.stack.grown.give(spare - stalled)
		t.grown, t.stalled = t.grown-spare, t.stalled-stalled
	}
}

func (c *stream) watchWindow(wait time.Duration) {
	t := &c.window
	if t.watched || !c.receiving() {
		return
	}
	if t.watched = true; t.timer == nil {
		t.timer = time.AfterFunc(wait, c.checkWindow)
	} else {
		t.timer.Reset(wait)
	}
}

func (c *stream) checkWindow() {
	c.mu.Lock()
	defer c.mu.Unlock()
	t, stack := &c.window, c.device.stack
	if t.idle++; t.trickle >= t.size/2 {
		t.idle, t.trickle = 0, 0
	}
	read := t.read
	t.watched, t.read = false, false
	scarce := stack.grown.halfTaken() || t.stalled > 0 && stack.stalled.halfTaken()

	switch waits := c.peerWaitsForRead(); {
	case waits && !read && !c.growWindow(&stack.stalled, stack.stalled.limit):
		c.watchWindow(refusedPeriod)
	case waits:
		t.idle = 0
		c.watchWindow(windowPeriod)
	case t.grown == 0 || !c.receiving():
	case t.idle >= idleLooks || t.idle > 0 && scarce:
		c.shrinkWindow()
	default:
		c.watchWindow(windowPeriod)
	}
	c.trimWindow()
	c.advance()
}

// shrinkWindow leaves the peer the room that it began with. The budget comes
// back once the peer has answered.
func (c *stream) shrinkWindow() {
	t := &c.window
	if !t.fixed {
		t.size = min(t.size, c.recvWindow.Unread()+firstWindow)
	}
	t.limiting, t.carried, t.trickle = false, 0, 0
	if !t.retracting && c.recvWindow.Retract(t.base()) {
		t.retracting = true
		c.flagsOwed |= wire.Retract
	}
}

// retracted takes the peer's word that it keeps to the lower limit.
func (c *stream) retracted() {
	c.window.retracting = false
	c.recvWindow.Settle()
	if c.trimWindow(); c.window.grown > 0 {
		c.watchWindow(windowPeriod)
	}
}

// SetReadBuffer fixes the receive window, the most that the peer may send ahead
// of Read, at from 4 KiB to 1 GiB. Room already promised is not taken back.
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.set(func() {
		c.window.fix(bytes)
		c.advance()
	})
}
