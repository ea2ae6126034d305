package anchor

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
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

// A Group is the connections that share a process's devices. The zero value works.
type Group struct {
	moves [causeCount]atomic.Uint64

	mu    sync.Mutex
	conns map[*Conn]struct{}
	// gotPath counts, by transport, the connections that have had a path.
	gotPath map[string]uint64
}

func (g *Group) add(c *Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.conns == nil {
		g.conns, g.gotPath = map[*Conn]struct{}{}, map[string]uint64{}
	}
	g.conns[c] = struct{}{}
}

func (g *Group) remove(c *Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.conns, c)
}

func (g *Group) countPath(transport string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.gotPath[transport]++
}

// Conns returns those that are open, oldest first.
func (g *Group) Conns() []*Conn {
	g.mu.Lock()
	conns := slices.Collect(maps.Keys(g.conns))
	g.mu.Unlock()
	slices.SortFunc(conns, func(a, b *Conn) int { return a.started.Compare(b.started) })
	return conns
}

// Started is when the connection was made.
func (c *Conn) Started() time.Time { return c.started }

// GotPath counts the connections that have had a path on a transport.
func (g *Group) GotPath(transport string) uint64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.gotPath[transport]
}

// Moves counts the moves of all connections, past and present. Every cause has
// an entry, under its name.
func (g *Group) Moves() map[string]uint64 {
	moves := map[string]uint64{}
	for cause := noCause + 1; cause < causeCount; cause++ {
		moves[cause.String()] = g.moves[cause].Load()
	}
	return moves
}

// MakeRoom takes the path of the connection that has been idle for longest, and
// waits until its device has everything back. It reports false if none is idle.
func (g *Group) MakeRoom() bool {
	type idler struct {
		conn  *Conn
		since time.Time
	}
	var idlers []idler
	for _, c := range g.Conns() {
		c.mu.Lock()
		if since, ok := c.idleSince(); ok {
			idlers = append(idlers, idler{c, since})
		}
		c.mu.Unlock()
	}
	slices.SortFunc(idlers, func(a, b idler) int { return a.since.Compare(b.since) })
	for _, i := range idlers {
		if path := i.conn.yield(); path != nil {
			defer time.AfterFunc(yieldTimeout, path.Drop).Stop()
			select {
			case <-path.Released():
			case <-time.After(releaseTimeout):
			}
			return true
		}
	}
	return false
}

// idleSince reports false for a path that the connection cannot do without, or
// that holds nothing scarce.
func (c *Conn) idleSince() (time.Time, bool) {
	if c.path == nil || c.local || c.anchor.failed || c.closing.closed || c.out.Logged() > 0 {
		return time.Time{}, false
	}
	since, idle := c.path.IdleSince()
	return since, idle && time.Since(since) >= minIdle
}

func (c *Conn) yield() *stream.Stream {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, ok := c.idleSince(); !ok {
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
