// Package ipaddr has the rules about IP addresses that every provider follows.
package ipaddr

import "net/netip"

// NeedsZone reports whether ip means nothing without its interface.
func NeedsZone(ip netip.Addr) bool { return ip.Is6() && ip.IsLinkLocalUnicast() }

// WildcardLike returns the unspecified address of ip's family.
func WildcardLike(ip netip.Addr) netip.Addr {
	if ip.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// LoopbackLike returns the loopback address of ip's family.
func LoopbackLike(ip netip.Addr) netip.Addr {
	if ip.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}
