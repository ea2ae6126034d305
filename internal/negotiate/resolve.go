package negotiate

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
)

// resolve returns the addresses that package net would find, at least one. Net
// itself shows more than one only by making an IP socket for each, which shm must do without.
func resolve(ctx context.Context, r *net.Resolver, nw network, address string) ([]*net.TCPAddr, error) {
	if addr, err := netip.ParseAddrPort(address); err == nil && nw.family == "" && !addr.Addr().IsUnspecified() {
		ip := addr.Addr().As16() // the lookups below would add a twentieth to a short connection
		return []*net.TCPAddr{{IP: ip[:], Port: int(addr.Port()), Zone: addr.Addr().Zone()}}, nil
	}
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := r.LookupPort(ctx, nw.tcp(), service)
	if err != nil {
		return nil, err
	}
	if host == "" {
		return []*net.TCPAddr{{Port: port}}, nil
	}
	ips, err := lookup(ctx, r, nw, host)
	if err != nil {
		return nil, err
	}
	if len(ips) == 1 && ips[0].IP.Equal(net.IPv6unspecified) {
		ips = append(ips, net.IPAddr{IP: net.IPv4zero}) // IPv6 may be half configured
	}
	addrs := make([]*net.TCPAddr, len(ips))
	for i, ip := range ips {
		addrs[i] = &net.TCPAddr{IP: ip.IP, Port: port, Zone: ip.Zone}
	}
	return suitable(addrs, host, func(addr *net.TCPAddr) bool { return nw.family == "" || isIPv4(addr) == (nw.family == "4") })
}

func lookup(ctx context.Context, r *net.Resolver, nw network, host string) ([]net.IPAddr, error) {
	// Only LookupIPAddr keeps zones, and only LookupIP can leave out the AAAA query.
	if _, err := netip.ParseAddr(host); err == nil || nw.family != "4" {
		return r.LookupIPAddr(ctx, host)
	}
	ips, err := r.LookupIP(ctx, "ip4", host)
	addrs := make([]net.IPAddr, len(ips))
	for i, ip := range ips {
		addrs[i].IP = ip
	}
	return addrs, err
}

// suitable keeps the addresses that suit, and blames name if none does.
func suitable(addrs []*net.TCPAddr, name string, suits func(*net.TCPAddr) bool) ([]*net.TCPAddr, error) {
	if addrs, _ = partition(addrs, suits); len(addrs) == 0 {
		return nil, &net.AddrError{Err: "no suitable address found", Addr: name}
	}
	return addrs, nil
}

// plan checks the options, and returns the addresses to dial, in order.
func (d *dialer) plan(ctx context.Context, address string) (addrs []*net.TCPAddr, err error) {
	if d.placement, err = d.place(d.network); err != nil {
		return nil, err
	}
	if address == "" {
		return nil, errors.New("missing address")
	}
	if addrs, err = resolve(ctx, cmp.Or(d.Net.Resolver, net.DefaultResolver), d.network, address); err != nil {
		return nil, err
	}
	var isTCP bool
	if d.local, isTCP = d.Net.LocalAddr.(*net.TCPAddr); !isTCP && d.Net.LocalAddr != nil {
		return nil, &net.AddrError{Err: "mismatched local address type", Addr: d.Net.LocalAddr.String()}
	}
	if !isWildcard(d.local) {
		addrs, err = suitable(addrs, d.local.String(), func(addr *net.TCPAddr) bool {
			return isWildcard(addr) || isIPv4(addr) == isIPv4(d.local) && d.local.IP.To16() != nil
		})
		if err != nil {
			return nil, err
		}
	}
	if len(addrs) == 1 {
		return addrs, nil
	}
	preferred, others := partition(addrs, func(addr *net.TCPAddr) bool {
		return d.PreferSubnet.Contains(canonical(addrPortOf(addr)).Addr())
	})
	return append(preferred, others...), nil
}

func partition(addrs []*net.TCPAddr, belongs func(*net.TCPAddr) bool) (in, out []*net.TCPAddr) {
	for _, addr := range addrs {
		if belongs(addr) {
			in = append(in, addr)
		} else {
			out = append(out, addr)
		}
	}
	return in, out
}
