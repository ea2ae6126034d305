package ibvtest

import (
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
)

// HoldTCPPort stands for a plain TCP server on every address of the host, until
// release is called. An iWARP device cannot listen on that port, and a request
// that one sends to it is a violation.
func (h *Host) HoldTCPPort(num uint16) (release func()) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	h.tcpServers[num] = true
	return func() {
		h.f.mu.Lock()
		defer h.f.mu.Unlock()
		delete(h.tcpServers, num)
	}
}

// ruledOut says whether path keeps away from the port for being iWARP.
func (p *port) ruledOut(path ibv.Path) bool { return path.AvoidTCPPorts && p.adapter.iWARP }

func (p *port) errTCPPorts() error {
	return fmt.Errorf("ibvtest: %s: %w: %w: %w", p.adapter.name, ibv.ErrTCPPorts, ibv.ErrNoRoute, syscall.ENETUNREACH)
}

// refusal says why the port's device would not listen on addr, or is nil.
func (p *port) refusal(addr netip.AddrPort, opts ibv.ListenOptions) error {
	h, ip := p.adapter.host, addr.Addr()
	switch {
	case p.ruledOut(opts.Path):
		return p.errTCPPorts()
	case h.f.cfg.IPv4Only && ip.Is6() && (opts.IPv6Only || !ip.IsUnspecified()):
		return fmt.Errorf("ibvtest: listen on %v: %w", addr, syscall.EAFNOSUPPORT)
	case p.adapter.iWARP && h.tcpServers[addr.Port()]:
		return fmt.Errorf("ibvtest: listen on %v, which a TCP server has: %w", addr, syscall.EADDRINUSE)
	}
	return nil
}

// attach offers the listener to each device that its address covers. It fails
// only if all of them refuse.
func (l *listener) attach() error {
	var refusal error
	var served, onTCP bool
	for _, p := range l.host.ports {
		if ip := l.addr.Addr(); p.adapter.absent || !ip.IsUnspecified() && !ip.IsLoopback() && ip != p.addr {
			continue
		}
		if err := p.refusal(l.addr, l.opts); err != nil {
			refusal = err
		} else {
			served, onTCP = true, onTCP || p.adapter.iWARP
		}
	}
	if onTCP {
		l.host.counters.TCPListens++
	}
	if served {
		return nil
	}
	return refusal
}

// useTCPPort accounts for a request that is about to leave.
func (e *endpoint) useTCPPort() {
	if !e.dev.adapter.iWARP {
		return
	}
	e.dev.host.counters.TCPDials++
	if e.far.adapter.host.tcpServers[e.remote.Port()] {
		_ = e.f.violation("an iWARP request reached the plain TCP server on %v", e.remote)
	}
}
