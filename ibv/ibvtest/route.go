package ibvtest

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
)

// Resolve implements [ibv.Provider]. Of the active ports that fit, it takes the
// one whose address is most like dst.
func (h *Host) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	if err := h.call("Resolve"); err != nil {
		return nil, err
	}
	to, from := canonical(dst.Addr()), canonical(opts.Source.Addr())
	if to.IsUnspecified() {
		to = ipaddr.LoopbackLike(to)
	}
	if from.IsValid() && !h.canBind(from) {
		return nil, fmt.Errorf("ibvtest: bind %v: %w", from, syscall.EADDRNOTAVAIL)
	}
	if from.IsUnspecified() {
		from = netip.Addr{}
	}
	near, far := h.route(from, to, opts.Path), h.f.byAddr[to]
	if to.IsLoopback() {
		far = near
	}
	switch {
	case near == nil || from.IsLoopback() && far != nil && far.adapter.host != h:
		return nil, fmt.Errorf("ibvtest: resolve %v: %w: %w", to, ibv.ErrNoRoute, syscall.ENETUNREACH)
	case near.ruledOut(opts.Path):
		return nil, near.errTCPPorts()
	case far == nil || !far.resolves() || !near.resolves():
		return nil, fmt.Errorf("ibvtest: resolve %v: %w: %w", to, ibv.ErrNoRoute, syscall.EHOSTUNREACH)
	case from.IsValid():
	case to.IsLoopback():
		from = to
	default:
		from = near.addr
	}
	num := opts.Source.Port()
	if num == 0 {
		num = h.pickPort(true)
	} else if h.dialers[num] > 0 || h.listenerFor(netip.AddrPortFrom(from, num)) != nil {
		num = 0
	}
	if num == 0 {
		return nil, fmt.Errorf("ibvtest: bind %v: %w", opts.Source, syscall.EADDRINUSE)
	}
	h.dialers[num]++
	e := newEndpoint(near, far, netip.AddrPortFrom(from, num), netip.AddrPortFrom(to, dst.Port()))
	e.dialer = true
	return e, nil
}

func (h *Host) route(from, to netip.Addr, path ibv.Path) *port {
	var best *port
	for _, p := range h.ports {
		fits := p.active() && p.on(path) &&
			(to.IsLoopback() || p.addr.Is4() == to.Is4()) &&
			(!from.IsValid() || from.IsLoopback() || from == p.addr)
		switch {
		case !fits:
		case best == nil,
			to.IsLoopback() && best.ruledOut(path) && !p.ruledOut(path),
			!to.IsLoopback() && commonBits(p.addr, to) > commonBits(best.addr, to):
			best = p
		}
	}
	return best
}

// commonBits counts the leading bits that two addresses share.
func commonBits(a, b netip.Addr) int {
	bits := a.BitLen()
	for bits > 0 && !netip.PrefixFrom(a, bits).Contains(b) {
		bits--
	}
	return bits
}
