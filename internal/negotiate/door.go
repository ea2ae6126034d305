package negotiate

import (
	"context"
	"crypto/hmac"
	"net/netip"
	"slices"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// A door is where a listener's members get their later paths on one transport. It
// has a port of its own, since they outlive the listener, whose port must be free
// by then. It takes only tickets, so on RDMA it listens on every address.
type door struct {
	*stack.Listener
	transport Transport
	own       netip.Addr
	ctx       context.Context
	cancel    context.CancelFunc
}

// openDoor returns the port of a transport's door and its addresses, or nothing.
func (l *listener) openDoor(transport Transport) (port uint16, addrs []netip.Addr) {
	d := l.doors[transport]
	if d == nil {
		if d = l.newDoor(transport); d == nil {
			return 0, nil
		}
		l.doors[transport] = d
		go l.serveDoor(d)
	}
	if transport == RDMA && !d.own.IsLoopback() {
		ports := l.host.fabricAddrs(l.cfg.Stream.Path) // a member is told only once
		addrs = onePerPort(slices.Concat(ports.active, ports.lost), d.own)
	}
	return addrPortOf(d.Addr()).Port(), addrs
}

func (l *listener) newDoor(transport Transport) *door {
	fast, err := l.host.stack(transport)
	if err != nil || l.netns != processNamespace() {
		return nil
	}
	d := &door{transport: transport, own: l.cfg.addrOn(transport, l.addr).Addr()}
	bind := d.own
	if transport == RDMA && !bind.IsLoopback() {
		if bind = netip.IPv6Unspecified(); d.own.Is4() {
			bind = netip.IPv4Unspecified()
		}
	}
	d.Listener, err = fast.Listen(netip.AddrPortFrom(bind, 0), stack.ListenConfig{
		Config: l.cfg.Stream, Preamble: listenerPreamble, Optional: l.optional(transport),
		Screen: func(req stack.Request) (func(), error) { return nil, l.takeTicket(transport, req.Tag) },
		MakeRoom: func(ctx context.Context, req stack.Request) bool {
			t, _ := decodeTicket(req.Tag)
			return transport == RDMA && t.terms&termBusy != 0 && l.host.anchored.MakeRoom(ctx)
		},
	})
	if err != nil {
		return nil
	}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	return d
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

func (l *listener) serveDoor(d *door) {
	for {
		s, err := d.Accept()
		if err != nil {
			return
		}
		go l.serveTicket(d, s)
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

// closeUnusedDoors closes them once the listener and its last member have.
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
			d.cancel()
			_ = d.Close()
		}
	}
}
