package negotiate

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
)

var errListed = errors.New("the address was only listed")

// resolve returns the addresses that package net would dial from local, at least
// one. Net has no call for that, so it is made to try each, and is stopped before
// it binds or connects. Its error then names the first, even if that got no socket.
func resolve(ctx context.Context, r *net.Resolver, nw network, local *net.TCPAddr, address string) ([]*net.TCPAddr, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if only, err := netip.ParseAddrPort(address); err == nil && !only.Addr().IsUnspecified() {
		cancel() // there is no second address, so net need not make a socket
	}
	var listed []*net.TCPAddr
	lister := net.Dialer{Resolver: r, LocalAddr: local, FallbackDelay: -1}
	lister.Control = func(_, address string, _ syscall.RawConn) error {
		addr, _ := netip.ParseAddrPort(address) // only a first address can be spelled otherwise
		listed = append(listed, net.TCPAddrFromAddrPort(addr))
		return errListed
	}
	_, err := lister.DialContext(ctx, nw.tcp(), address)
	op, _ := errors.AsType[*net.OpError](err)
	first, found := op.Addr.(*net.TCPAddr)
	if !found {
		return nil, op.Err
	}
	if errors.Is(err, errListed) {
		listed = listed[1:]
	}
	return slices.Insert(listed, 0, first), nil
}

// plan checks the options, and returns the addresses to dial, in order.
func (d *dialer) plan(ctx context.Context, address string) (addrs []*net.TCPAddr, err error) {
	if d.placement, err = d.place(d.network); err != nil {
		return nil, err
	}
	d.local, _ = d.Net.LocalAddr.(*net.TCPAddr)
	if addrs, err = resolve(ctx, d.Net.Resolver, d.network, d.local, address); err != nil {
		return nil, err
	}
	if _, ok := d.Net.LocalAddr.(*net.TCPAddr); !ok && d.Net.LocalAddr != nil {
		return nil, &net.AddrError{Err: "mismatched local address type", Addr: d.Net.LocalAddr.String()}
	}
	preferred, others := partition(addrs, func(addr *net.TCPAddr) bool {
		return d.PreferSubnet.Contains(canonical(addrPortOf(addr)).Addr())
	})
	return append(preferred, others...), nil
}

func partition(addrs []*net.TCPAddr, belongs func(*net.TCPAddr) bool) (in, out []*net.TCPAddr) {
	in = slices.DeleteFunc(slices.Clone(addrs), func(addr *net.TCPAddr) bool { return !belongs(addr) })
	return in, slices.DeleteFunc(slices.Clone(addrs), belongs)
}
