package shm

import (
	"sync"
	"sync/atomic"
)

// timeWaitReleases is how many more ports are released, at least, before a released one
// is chosen again. It stands in for TIME_WAIT: a program may hold a connection
// after its endpoint is gone, and tell it from new ones by its addresses.
const timeWaitReleases = 8192

// A portTable knows the source ports of a provider's dialed connections, or of
// its accepted ones. A dialer only proposes a port: the listener, which alone
// sees every process, has the last word.
type portTable struct {
	mu     sync.Mutex
	routes map[route]*routePorts
	// spare is the last route to fall empty, whose set of ports is large.
	spare *routePorts
	// timeWait holds the ports released in this run of timeWaitReleases, and in the last.
	timeWait [2]portSet
	released int
}

type routePorts struct {
	route   route
	taken   portSet
	holders map[uint16]*lease
}

// A lease is a connection's hold on its source port.
type lease struct {
	// Guarded by portTable.mu.
	ports *routePorts
	port  uint16
	// disconnected lets a dialer that asks for this very port have it.
	disconnected atomic.Bool
}

// choose gives l the wished port if that is free and out of time-wait, and else
// another. Past the ephemeral ports, where TCP gives up, it takes any unprivileged
// one.
func (t *portTable) choose(l *lease, r route, wish uint16, ephemeral *ephemeralPorts) (port uint16, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ports := t.on(r)
	port, ok = wish, wish != 0 && !ports.taken.has(wish) && !t.timeWait[0].has(wish) && !t.timeWait[1].has(wish)
	if !ok {
		port, ok = ephemeral.pick(ephemeral.span, &ports.taken, &t.timeWait[0], &t.timeWait[1])
	}
	if !ok {
		port, ok = ephemeral.pick(ephemeral.span, &ports.taken)
	}
	if !ok {
		port, ok = ephemeral.pick(unprivileged, &ports.taken)
	}
	if ok {
		t.grant(l, ports, port)
	}
	return port, ok
}

// bind gives a dialer the port that it names, unless a connection to any target
// has that source. anySource makes it clash with every address of its family.
func (t *portTable) bind(l *lease, r route, port uint16, anySource bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for other, ports := range t.routes {
		overlap := other.source == r.source || anySource && other.source.Is4() == r.source.Is4()
		if other.namespace == r.namespace && overlap && ports.holders[port] != nil {
			return false
		}
	}
	t.grant(l, t.on(r), port)
	return true
}

// admit gives an accepted connection the port that its dialer keeps to, unless
// a live connection has the same pair of addresses.
func (t *portTable) admit(l *lease, r route, port uint16) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	ports := t.on(r)
	if holder := ports.holders[port]; holder != nil && !holder.disconnected.Load() {
		return false
	}
	t.grant(l, ports, port)
	return true
}

// move follows the listener's choice of port.
func (t *portTable) move(l *lease, port uint16) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := l.ports.route
	t.revoke(l)
	t.grant(l, t.on(r), port)
}

func (t *portTable) release(l *lease) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.revoke(l)
	t.timeWait[0].add(l.port)
	if t.released++; t.released == timeWaitReleases {
		t.timeWait, t.released = [2]portSet{1: t.timeWait[0]}, 0
	}
}

func (t *portTable) on(r route) *routePorts {
	ports := t.routes[r]
	if ports == nil && t.spare != nil && t.spare.route == r {
		ports = t.spare
	} else if ports == nil {
		ports = &routePorts{route: r, holders: map[uint16]*lease{}}
		ports.taken.add(r.target.Port()) // no connection is its own peer
	}
	return ports
}

// grant takes the port from any earlier holder.
func (t *portTable) grant(l *lease, ports *routePorts, port uint16) {
	if t.routes == nil {
		t.routes = map[route]*routePorts{}
	}
	l.ports, l.port = ports, port
	t.routes[ports.route], ports.holders[port] = ports, l
	ports.taken.add(port)
}

func (t *portTable) revoke(l *lease) {
	ports := l.ports
	if ports.holders[l.port] != l {
		return
	}
	delete(ports.holders, l.port)
	if l.port != ports.route.target.Port() {
		ports.taken.remove(l.port)
	}
	if len(ports.holders) == 0 {
		delete(t.routes, ports.route)
		t.spare = ports
	}
}
