package negotiate

import (
	"context"
	"errors"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"github.com/rsock-go/rnet/internal/leaf/routes"
)

// addrPortOf returns a TCP address with IPv4 unmapped, or zero for any other.
func addrPortOf(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	ap := tcp.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

// canonical drops what two hosts may spell differently.
func canonical(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap().WithZone(""), addr.Port())
}

func sameHost(a, b netip.AddrPort) bool { return canonical(a).Addr() == canonical(b).Addr() }

func isWildcard(addr *net.TCPAddr) bool {
	return addr == nil || len(addr.IP) == 0 || addr.IP.IsUnspecified()
}

func isIPv4(addr *net.TCPAddr) bool { return addr.IP.To4() != nil }

// target returns where a dial of addr leads: a wildcard means this host.
func (d *dialer) target(addr *net.TCPAddr) netip.AddrPort {
	ap, local := addrPortOf(addr), addrPortOf(d.local).Addr()
	switch {
	case !isWildcard(addr):
		return ap
	case local.Is4() && !local.IsUnspecified():
		if !ap.Addr().Is6() {
			return netip.AddrPortFrom(local, ap.Port())
		}
	case d.network.family == "6" || ap.Addr().Is6() || local.Is6():
		return netip.AddrPortFrom(netip.IPv6Loopback(), ap.Port())
	}
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), ap.Port())
}

// literal spells addr so that package net parses it back, which it does not
// for IPv4 with a zone.
func literal(addr *net.TCPAddr) string {
	if addr.Zone != "" && isIPv4(addr) {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(addr.IP.To16())).WithZone(addr.Zone), uint16(addr.Port)).String()
	}
	return addr.String()
}

// checkLocal returns the error of binding a LocalAddr that is out of range.
func (d *dialer) checkLocal() error {
	switch {
	case d.local == nil:
	case len(d.local.IP) > 0 && !isIPv4(d.local) && (d.network.family == "4" || d.network.family == "" && len(d.local.IP) <= net.IPv4len):
		return &net.AddrError{Err: "non-IPv4 address", Addr: d.local.IP.String()}
	case len(d.local.IP) > 0 && d.local.IP.To16() == nil:
		return &net.AddrError{Err: "non-IPv6 address", Addr: d.local.IP.String()}
	case d.local.Port < 0 || d.local.Port > math.MaxUint16:
		return os.NewSyscallError("bind", syscall.EINVAL)
	}
	return nil
}

// isLocal reports whether the calling thread's network namespace has the address.
func isLocal(addr netip.AddrPort) bool {
	local, _ := routes.IsLocal(canonical(addr).Addr(), 0)
	return local
}

// resolve returns the addresses that package net would find, at least one.
func resolve(ctx context.Context, r *net.Resolver, nw network, address string) ([]*net.TCPAddr, error) {
	if address == "" {
		return []*net.TCPAddr{{}}, nil
	}
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	if r == nil {
		r = net.DefaultResolver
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
