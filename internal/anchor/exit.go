package anchor

import (
	"math"
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

const (
	// ExitTimeout is how long Flush waits for a connection that makes no progress.
	ExitTimeout              = 5 * time.Second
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
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handover.exiting = true
	asked := c.path
	if asked != nil && !c.local {
		asked.AskAnew() // an earlier question has acknowledged less
	}
	leave, progress := c.beginLeaving(), int64(0)
	// owed is the anchor's position when every byte was first safe. Later Writes prolong no wait for duplicates.
	owed := int64(math.MaxInt64)
	for idle, pause := time.Duration(0), minExitPoll; idle < ExitTimeout && !c.closing.done; idle, pause = idle+pause, min(2*pause, maxExitPoll) {
		c.steps(false)
		if c.anchor.failed { // so only the path can end the stream
			c.out.End()
		}
		c.dropDuplicates()
		safe := c.goOnLeaving(&leave) && !c.out.AtRisk() && !c.out.Held() && !c.pathOwesEnd()
		now := int64(c.out.Written())
		if !c.anchor.closed {
			now -= int64(c.socket.Unacknowledged())
		}
		if safe {
			owed = min(owed, int64(c.out.Written()))
		}
		if safe && (!c.fearsDuplicates(asked) || now >= owed) || c.out.Broken() {
			return
		} else if !safe {
			now += int64(c.out.First())
		}
		if now != progress {
			progress, idle, pause = now, 0, minExitPoll
		}
		c.wait(nil, time.Now().Add(pause))
	}
}

// fearsDuplicates reports whether the peer may yet send again what its path has brought,
// and so draw a reset that cuts the socket's last bytes short. The answer to our
// question rules that out, but for what is on its way and what earlier paths brought.
func (c *Conn) fearsDuplicates(asked *stream.Stream) bool {
	answered := c.path != nil && c.path == asked && !c.health.asking
	oneSource := !c.counts.lostPath || len(c.paths) == 1 && c.in.Sought()
	return (!answered || !oneSource || c.in.anchorLags) && c.in.engaged && c.mayGetDuplicates() && c.undelivered()
}

// pathOwesEnd reports whether a connection with no anchor has yet to deliver its FIN.
func (c *Conn) pathOwesEnd() bool {
	if !c.anchor.failed || c.path == nil {
		return false
	}
	return !c.out.allOnPath() || c.path.Status().DeviceBusy
}
