package negotiate

import (
	"math"
	"net"
	"net/netip"
	"os"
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
