package negotiate

import (
	"context"
	"crypto/hmac"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/negotiate/folder"
)

// A door is where members get their later paths on one transport. It has a port of
// its own, since they outlive their listener, whose port must be free by then. It
// takes only tickets, so it may listen on every address, and for many listeners.
type door struct {
	*stack.Listener
	doorKey
	ctx    context.Context
	cancel context.CancelFunc
	// doorway is set if the door is in a shared folder.
	doorway *folder.Doorway
	// listeners is replaced, never changed, and under doorTable.mu.
	listeners atomic.Pointer[[]*listener]
}

// A doorKey is all that listeners must have in common to share a door.
type doorKey struct {
	transport Transport
	bind      netip.Addr
	stream    stack.Config
	keepsTCP  bool
	// folder, if set, takes the place of bind.
	folder string
}

// A doorTable has the doors of a host. Its lock comes after a listener's.
type doorTable struct {
	mu   sync.Mutex
	open map[doorKey]*door
}

// enter adds l to the door for key, which it opens if there is none.
func (t *doorTable) enter(l *listener, key doorKey) (*door, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if d := t.open[key]; d != nil && !d.doorway.Lost() {
		d.listeners.Store(new(append(slices.Clone(*d.listeners.Load()), l)))
		return d, nil
	}
	d := &door{doorKey: key}
	addr, err := d.findPlace()
	if err == nil {
		err = l.listenAtDoor(d, addr)
	}
	if err != nil {
		d.doorway.Close()
		return nil, err
	}
	if t.open == nil {
		t.open = map[doorKey]*door{}
	}
	t.open[key] = d
	return d, nil
}

// leave says whether l was the last at d, which the caller then closes.
func (t *doorTable) leave(l *listener, d *door) (last bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	rest := slices.DeleteFunc(slices.Clone(*d.listeners.Load()), func(other *listener) bool { return other == l })
	if d.listeners.Store(&rest); len(rest) == 0 && t.open[d.doorKey] == d {
		delete(t.open, d.doorKey)
	}
	return len(rest) == 0
}

// openDoor returns the port of a transport's door and its addresses, or nothing.
func (l *listener) openDoor(transport Transport) (port uint16, addrs []netip.Addr) {
	d := l.doors[transport]
	if d == nil {
		if d = l.findDoor(transport); d == nil {
			return 0, nil
		}
		l.doors[transport] = d
	}
	if transport == RDMA && !d.bind.IsLoopback() {
		ports := l.host.fabricAddrs(l.cfg.Stream.Path) // a member is told only once
		addrs = onePerPort(slices.Concat(ports.active, ports.lost), l.cfg.addrOn(transport, l.addr).Addr())
	}
	return addrPortOf(d.Addr()).Port(), addrs
}

func (l *listener) findDoor(transport Transport) *door {
	if l.netns != processNamespace() {
		return nil
	}
	key := doorKey{transport: transport, bind: netip.IPv6Unspecified(), stream: l.cfg.Stream, keepsTCP: l.keepsTCP}
	switch own := l.cfg.addrOn(transport, l.addr).Addr(); {
	case transport == SHM:
	case own.IsLoopback():
		key.bind = own
	case own.Is4():
		key.bind = netip.IPv4Unspecified()
	}
	d, _ := l.host.doors.enter(l, key) // the members go without later paths
	return d
}

// listenAtDoor opens d, with l as its first listener.
func (l *listener) listenAtDoor(d *door, addr netip.AddrPort) error {
	host, transport, cfg := l.host, d.transport, l.cfg.Stream
	fast, err := host.stack(transport)
	if err != nil {
		return err
	}
	if d.doorway != nil {
		cfg.Path.Venue = d.doorway
	}
	d.listeners.Store(&[]*listener{l})
	d.Listener, err = fast.Listen(addr, stack.ListenConfig{
		Config: cfg, Preamble: listenerPreamble, Optional: l.optional(transport, d.noteShortage),
		Screen: func(req stack.Request) (func(), error) {
			if owner := d.ownerOf(req.Tag); owner != nil {
				return nil, owner.takeTicket(transport, req.Tag)
			}
			return nil, wire.RefusedJoin
		},
		MakeRoom: func(ctx context.Context, req stack.Request) bool {
			t, _ := decodeTicket(req.Tag)
			return transport == RDMA && t.terms&termBusy != 0 && host.anchored.MakeRoom(ctx)
		},
	})
	if err == nil {
		d.ctx, d.cancel = context.WithCancel(context.Background())
		go d.serve()
	}
	return err
}

// ownerOf returns the listener with the member that a ticket names, or nil.
func (d *door) ownerOf(tag []byte) *listener {
	t, err := decodeTicket(tag)
	if err != nil {
		return nil
	}
	for _, l := range *d.listeners.Load() {
		l.mu.Lock()
		m := l.members[t.id]
		l.mu.Unlock()
		if m != nil {
			return l
		}
	}
	return nil
}

// takeTicket passes a member's ticket once.
func (l *listener) takeTicket(transport Transport, tag []byte) error {
	t, err := decodeTicket(tag)
	l.mu.Lock()
	defer l.mu.Unlock()
	m := l.members[t.id]
	if err != nil || m == nil || m.client.transport != transport || t.serial <= m.serial || !hmac.Equal(tag, t.encode(&m.secret)) {
		return wire.RefusedJoin
	}
	m.serial = t.serial
	return nil
}

func (d *door) serve() {
	for {
		s, err := d.Accept()
		if err != nil {
			return
		}
		go func() {
			if l := d.ownerOf(s.Tag()); l != nil {
				l.serveTicket(d, s)
			} else {
				s.Reset()
			}
		}()
	}
}

func (l *listener) serveTicket(d *door, s *stream.Stream) {
	ctx, cancel := context.WithCancel(d.ctx)
	defer cancel()
	defer afterRunning(l.host.offerLifetime, cancel)()
	stop := interruptWhenDone(ctx, s)
	t, _ := decodeTicket(s.Tag()) // takeTicket has checked it
	r, err := readRequest(s, d.transport, t.serial)
	l.mu.Lock()
	m := l.members[t.id]
	l.mu.Unlock()
	proven := err == nil && r.check(s) == nil && m != nil && r.terms&^(termCheck|termBare) == 0 && r.proves(&m.secret)
	stop()

	l.mu.Lock()
	defer l.mu.Unlock()
	// A dialer that has sent a newer ticket has given this path up.
	if !proven || m.serial != t.serial {
		s.Reset()
		return
	}
	m.admit(s, r, nil)
}

// closeUnusedDoors leaves them once the listener and its last member have closed.
func (l *listener) closeUnusedDoors() {
	l.mu.Lock()
	doors := l.doors
	if !l.queue.Closed() || len(l.members) > 0 {
		l.mu.Unlock()
		return
	}
	clear(l.doors[:])
	l.mu.Unlock()
	for _, d := range doors {
		if d != nil {
			l.leaveDoor(d)
		}
	}
}

// leaveDoor needs the lock to be free.
func (l *listener) leaveDoor(d *door) {
	if l.host.doors.leave(l, d) {
		d.cancel()
		d.doorway.Close()
		_ = d.Close()
	}
}
