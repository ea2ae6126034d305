package anchor

import (
	"context"
	"slices"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stream"
)

const (
	// minIdle is how long a connection must have been idle to give up its path.
	minIdle = 250 * time.Millisecond
	// yieldTimeout bounds the wait for the peer's device to hear of that, and
	// releaseTimeout the wait for this end's to let go.
	yieldTimeout, releaseTimeout = 100 * time.Millisecond, time.Second
)

// MakeRoom takes the path of the connection that has been idle for longest, and
// waits until its device has everything back. It reports false if none is idle.
// ctx ends only its wait.
func (g *Group) MakeRoom(ctx context.Context) bool { return g.takePath(ctx, false) }

// SeizeRoom is MakeRoom, but takes a busy connection's path if none is idle.
func (g *Group) SeizeRoom(ctx context.Context) bool {
	return g.takePath(ctx, false) || g.takePath(ctx, true)
}

func (g *Group) takePath(ctx context.Context, evenBusy bool) bool {
	type holder struct {
		conn *Conn
		used time.Time
	}
	var holders []holder
	for _, c := range g.Conns() {
		c.mu.Lock()
		if used, ok := c.canYield(evenBusy); ok {
			holders = append(holders, holder{c, used})
		}
		c.mu.Unlock()
	}
	slices.SortFunc(holders, func(a, b holder) int { return a.used.Compare(b.used) })
	for _, h := range holders {
		if path := h.conn.yield(evenBusy); path != nil {
			drop := time.AfterFunc(yieldTimeout, path.Drop)
			select {
			case <-path.Released():
				drop.Stop()
			case <-ctx.Done():
			case <-time.After(releaseTimeout):
			}
			return true
		}
	}
	return false
}

// canYield reports false for a path that the connection cannot do without, or that
// holds nothing scarce but its whole device. used is about when data last passed.
func (c *Conn) canYield(evenBusy bool) (used time.Time, ok bool) {
	if c.path == nil || c.local || !c.hasAnchor() || c.closing.closed {
		return used, false
	}
	used, idle := c.path.IdleSince()
	return used, evenBusy || idle && c.out.Logged() == 0 && time.Since(used) >= minIdle
}

func (c *Conn) yield(evenBusy bool) *stream.Stream {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, ok := c.canYield(evenBusy); !ok {
		return nil
	}
	path := c.path
	path.Yield()
	if c.losePath(CauseYielded, ErrYielded); c.keeper != nil {
		c.keeper.PathEnded(false)
	}
	c.advance()
	return path
}
