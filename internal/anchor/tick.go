package anchor

import (
	"bytes"
	"time"
)

// A connection with bytes under way looks at them on each tick. Its waits are sums
// of ticks, so a pause of this process, in which it could not hear, uses up only one.
const shortTick, longTick = 25 * time.Millisecond, 125 * time.Millisecond

// keepTicking follows anything that may have left bytes under way.
func (c *Conn) keepTicking() {
	if c.tickLength == 0 && c.hasWork() {
		c.startTick(shortTick)
	}
}

// tickSoon cuts a long tick short.
func (c *Conn) tickSoon() {
	if c.tickLength != shortTick {
		c.startTick(shortTick)
	}
}

func (c *Conn) hasWork() bool {
	o := &c.out
	return !c.closing.done && (c.closing.closed || !o.Broken() && (o.Unsettled() || o.Logged() > 0 || o.stuck || o.Held() || c.awaitsVerdict()))
}

func (c *Conn) startTick(after time.Duration) {
	if c.tickLength = after; c.timer == nil {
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
	c.watchHold()
	c.trimLog()
	c.settle()
	progressed, next := c.watchPath()
	if c.closing.closed {
		c.watchClose(progressed)
	}
	c.tickLength = next
	c.advance()
	if c.out.Logged() > 0 {
		c.wantPath()
	} else {
		c.out.log = bytes.Buffer{}
	}
	if c.hasWork() {
		c.startTick(c.tickLength)
	} else {
		c.tickLength = 0
	}
}
