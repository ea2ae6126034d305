package rsock

import "github.com/rsock-go/rnet/rsock/credits"

const (
	firstWindow = 256 << 10
	maxWindow   = 4 << 20
	minWindow   = 4 << 10
	// pressedWindow is all that a window reopens to while the stack's unread
	// bytes are over their limit.
	pressedWindow = 16 << 10
)

// A windowTuner sizes the receive window.
type windowTuner struct {
	size  int
	fixed bool
	// grown is what the size has taken from the stack's budget.
	grown int
	// limiting counts bytes read promptly while the peer was short of window.
	limiting int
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

func (c *stream) windowSize() int {
	if c.inbox.memory.spent() {
		return min(c.window.size, pressedWindow)
	}
	return c.window.size
}

func (c *stream) windowUpdateDue() bool {
	return !c.finReceived && !c.closed && c.recvWindow.UpdateDue(c.windowSize())
}

// consumed reopens the window by n bytes that the application took, and doubles
// it if it is the window, not the reader, that holds the peer back.
func (c *stream) consumed(n int) {
	c.recvWindow.Consumed(n)
	t := &c.window
	if !t.fixed && t.size < maxWindow && c.recvWindow.Promised() <= t.size*3/4 && c.recvWindow.Unread() <= t.size/2 {
		if t.limiting += n; t.limiting >= t.size/2 && c.phase == phaseOpen && c.device.stack.grown.take(t.size) {
			t.grown += t.size
			t.size, t.limiting = 2*t.size, 0
		}
	}
	if c.windowUpdateDue() {
		c.advance()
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
