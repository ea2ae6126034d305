package anchor

import (
	"sync"
	"time"
)

const (
	// exitTimeout is how long Flush waits for a connection that makes no progress.
	exitTimeout              = 5 * time.Second
	minExitPoll, maxExitPoll = 50 * time.Microsecond, 5 * time.Millisecond
)

// Flush readies the connections for the process's exit, after which the kernel
// finishes their streams. It fails no call that is still under way.
func (g *Group) Flush() {
	var flushes sync.WaitGroup
	for _, c := range g.Conns() {
		flushes.Go(c.flush)
	}
	flushes.Wait()
}

// flush polls, since Close may be the one that waits for the signals.
func (c *Conn) flush() {
	defer c.dropOverhead()
	c.mu.Lock()
	defer c.mu.Unlock()
	leave, progress := c.beginLeaving(), c.out.Written()
	for idle, pause := time.Duration(0), minExitPoll; idle < exitTimeout && !c.closing.done; idle, pause = idle+pause, min(2*pause, maxExitPoll) {
		c.steps(false)
		if c.anchor.failed { // so only the path can end the stream
			c.out.End()
		}
		if c.goOnLeaving(&leave) && !c.out.AtRisk() && !c.pathOwesEnd() || c.out.Broken() {
			return
		}
		if now := c.out.Written() + c.out.First(); now != progress {
			progress, idle, pause = now, 0, minExitPoll
		}
		c.wait(nil, time.Now().Add(pause))
	}
}

// pathOwesEnd reports whether a connection with no anchor has yet to deliver its FIN.
func (c *Conn) pathOwesEnd() bool {
	if !c.anchor.failed || c.path == nil {
		return false
	}
	return !c.out.allOnPath() || c.path.Status().DeviceBusy
}
