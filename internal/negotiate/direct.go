package negotiate

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

// direct connects on the one transport that the network names.
func (d *dialer) direct(ctx context.Context, addr *net.TCPAddr) (net.Conn, error) {
	if err := d.checkLocal(); err != nil {
		return nil, err
	}
	fast, err := d.host.stack(d.network.transport)
	if err != nil {
		return nil, err
	}
	source := addrPortOf(d.local)
	if isWildcard(d.local) {
		source = netip.AddrPortFrom(netip.Addr{}, source.Port())
	}
	dst := d.addrOn(d.network.transport, d.target(addr))
	path, err := fast.Dial(ctx, dst, stack.DialConfig{Config: d.Stream, Source: source})
	if err != nil {
		return nil, cmp.Or(contextError(ctx), asKernelError(d.network.transport, source, err))
	}
	d.trace.done(addr, nil)
	return (*rsock.Conn)(path.HandOver()), nil
}

// listenDirect listens on the one transport that the network names.
func (h *Host) listenDirect(ctx context.Context, nw network, address string, cfg ListenConfig) (timedListener, error) {
	addrs, err := resolve(ctx, net.DefaultResolver, nw, cmp.Or(address, ":0"))
	if err != nil {
		return nil, listenError(nw, nil, err)
	}
	addr := addrs[max(slices.IndexFunc(addrs, isIPv4), 0)]
	bind := addrPortOf(addr)
	if isWildcard(addr) {
		bind = netip.AddrPortFrom(netip.IPv6Unspecified(), bind.Port())
		if nw.family == "4" {
			bind = netip.AddrPortFrom(netip.IPv4Unspecified(), bind.Port())
		}
	}
	screen := func(req stack.Request) (func(), error) {
		switch {
		case !cfg.admits(req.Remote):
			return nil, wire.RefusedFilter
		case len(req.Tag) > 0: // an offer to whoever holds the TCP port
			return nil, wire.RefusedOffer
		}
		return nil, nil
	}
	ln, err := h.bind(nw.transport, bind, &cfg, stack.ListenConfig{IPv6Only: nw.family == "6", Screen: screen})
	if err != nil {
		return nil, listenError(nw, addr, asKernelError(nw.transport, bind, err))
	}
	return (*rsock.Listener)(ln), nil
}

// asKernelError gives an ordinary failure the form that it has on TCP, which
// callers unwrap by hand. One that has more to say stays as it is.
func asKernelError(transport Transport, local netip.AddrPort, err error) error {
	switch _, rejected := err.(*ibv.RejectError); { //nolint:errorlint // a wrapped one gives a reason
	case rejected:
		return os.NewSyscallError("connect", syscall.ECONNREFUSED)
	case errors.Is(err, syscall.EADDRINUSE) && transport == RDMA: // that of shm has this form, or names a limit
		return os.NewSyscallError("bind", syscall.EADDRINUSE)
	case errors.Is(err, syscall.EADDRNOTAVAIL) && local.IsValid() && !local.Addr().IsUnspecified() && !isLocal(local):
		return os.NewSyscallError("bind", syscall.EADDRNOTAVAIL)
	}
	return err
}
