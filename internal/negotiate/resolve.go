package negotiate

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
)

// resolve returns the addresses that package net would find, at least one.
func resolve(ctx context.Context, r *net.Resolver, nw network, address string) ([]*net.TCPAddr, error) {
	if address == "" {
		return []*net.TCPAddr{{}}, nil
	}
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	r = cmp.Or(r, net.DefaultResolver)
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
	var addrs []*net.TCPAddr
	for _, ip := range ips {
		addr := &net.TCPAddr{IP: ip.IP, Port: port, Zone: ip.Zone}
		if nw.family == "" || isIPv4(addr) == (nw.family == "4") {
			addrs = append(addrs, addr)
		}
	}
	if len(addrs) == 0 {
		return nil, noSuitableAddress(host)
	}
	return addrs, nil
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

func noSuitableAddress(addr string) error {
	return &net.AddrError{Err: "no suitable address found", Addr: addr}
}

// candidates returns the addresses to dial, in order.
func (d *dialer) candidates(ctx context.Context, address string) ([]*net.TCPAddr, error) {
	if address == "" {
		return nil, errors.New("missing address")
	}
	addrs, err := resolve(ctx, d.Net.Resolver, d.network, address)
	if err != nil {
		return nil, err
	}
	if d.Net.LocalAddr != nil {
		var ok bool
		if d.local, ok = d.Net.LocalAddr.(*net.TCPAddr); !ok {
			return nil, &net.AddrError{Err: "mismatched local address type", Addr: d.Net.LocalAddr.String()}
		}
	}
	if !isWildcard(d.local) {
		addrs = slices.DeleteFunc(addrs, func(addr *net.TCPAddr) bool {
			return !isWildcard(addr) && (isIPv4(addr) != isIPv4(d.local) || d.local.IP.To16() == nil)
		})
		if len(addrs) == 0 {
			return nil, noSuitableAddress(d.local.String())
		}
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
