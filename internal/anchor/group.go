package anchor

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Group is the connections that share a process's devices. The zero value works.
type Group struct {
	// OnUse, if set before the first, hears of each connection that comes (1) or goes (-1).
	OnUse func(conns int)
	// OnPlain, if set before the first, gets the socket of one that goes after [Conn.Detach]. A copy may live on.
	OnPlain func(socket uintptr, transport string)

	moves [causeCount]atomic.Uint64
	// tcpSent and tcpReceived lag behind the connections: see [Conn.addToSums].
	tcpSent, tcpReceived atomic.Uint64

	mu    sync.Mutex
	conns map[*Conn]struct{}
	// gotPath counts, by transport, the connections that have had a path.
	gotPath map[string]uint64
	// spareTicks counts the calls of spareTick from spareSince on.
	spareTicks int
	spareSince time.Time
}

func (g *Group) add(c *Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.conns == nil {
		g.conns, g.gotPath = map[*Conn]struct{}{}, map[string]uint64{}
	}
	if g.conns[c] = struct{}{}; g.OnUse != nil {
		g.OnUse(1)
	}
}

func (g *Group) remove(c *Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if _, member := g.conns[c]; member && g.OnUse != nil {
		g.OnUse(-1)
	}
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
