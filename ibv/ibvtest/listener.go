package ibvtest

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

const (
	defaultBacklog = 1024
	firstEphemeral = 32768
	ephemeralPorts = 65536 - firstEphemeral
)

type listener struct {
	host     *Host
	addr     netip.AddrPort
	opts     ibv.ListenOptions
	requests []*endpoint
	changed  sync.Cond
	closed   bool
}

// Listen implements [ibv.Provider].
func (h *Host) Listen(addr netip.AddrPort, opts ibv.ListenOptions) (ibv.Listener, error) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	if err := h.call("Listen"); err != nil {
		return nil, err
	}
	ip, num := canonical(addr.Addr()), addr.Port()
	if opts.Backlog < 0 {
		return nil, invalid("backlog of %d", opts.Backlog)
	}
	if !h.canBind(ip) {
		return nil, fmt.Errorf("ibvtest: bind %v: %w", addr, syscall.EADDRNOTAVAIL)
	}
	if num == 0 {
		num = h.pickPort(false)
	}
	opts.Backlog = cmp.Or(opts.Backlog, defaultBacklog)
	l := &listener{host: h, addr: netip.AddrPortFrom(ip, num), opts: opts}
	clashes := func(other *listener) bool { return other.serves(ip) || l.serves(other.addr.Addr()) }
	if num == 0 || h.dialers[num] > 0 || slices.ContainsFunc(h.listeners[num], clashes) {
		return nil, fmt.Errorf("ibvtest: bind %v: %w", addr, syscall.EADDRINUSE)
	}
	if err := l.attach(); err != nil {
		return nil, err
	}
	l.changed.L = &h.f.mu
	h.listeners[num] = append(h.listeners[num], l)
	h.f.opened(census.Listener)
	return l, nil
}

func (h *Host) canBind(ip netip.Addr) bool {
	p := h.f.byAddr[ip]
	return ip.IsUnspecified() || ip.IsLoopback() || p != nil && p.adapter.host == h && !p.adapter.absent
}

// pickPort returns a free port, or 0. Once all are taken dialers may share,
// so that one host can stand for many.
func (h *Host) pickPort(mayShare bool) uint16 {
	share := mayShare && len(h.dialers)+len(h.listeners) >= ephemeralPorts
	for range ephemeralPorts {
		num := uint16(firstEphemeral + h.nextPort)
		h.nextPort = (h.nextPort + 1) % ephemeralPorts
		if h.listeners[num] == nil && (share || h.dialers[num] == 0) {
			return num
		}
	}
	return 0
}

func (l *listener) serves(ip netip.Addr) bool {
	bound := l.addr.Addr()
	if !bound.IsUnspecified() {
		return bound == ip
	}
	return bound.Is4() == ip.Is4() || bound.Is6() && !l.opts.IPv6Only
}

func (h *Host) listenerFor(addr netip.AddrPort) *listener {
	for _, l := range h.listeners[addr.Port()] {
		if l.serves(addr.Addr()) {
			return l
		}
	}
	return nil
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) Accept() (ibv.Endpoint, error) {
	l.host.f.mu.Lock()
	defer l.host.f.mu.Unlock()
	l.host.await(&l.changed, func() bool { return len(l.requests) > 0 }, func() bool { return l.closed })
	if l.closed {
		return nil, net.ErrClosed
	}
	e := l.requests[0]
	l.requests[0], l.requests = nil, l.requests[1:]
	return e, nil
}

func (l *listener) Close() error {
	h := l.host
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	if l.closed {
		return nil
	}
	l.closed = true
	l.changed.Broadcast()
	num := l.addr.Port()
	if h.listeners[num] = without(h.listeners[num], l); len(h.listeners[num]) == 0 {
		delete(h.listeners, num)
	}
	for _, e := range l.requests {
		e.free()
	}
	l.requests = nil
	h.f.closed(census.Listener)
	return h.call("Listener.Close")
}
