// Package routes asks the kernel which addresses are this host's, and which way
// packets take. Its functions answer for the network namespace of the calling
// thread, and a [Table] for the one in which it was opened.
//
// A link is the index of an interface, or zero for any.
package routes

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"syscall"
)

// IsLocal reports whether this host has ip. link is that of a link-local
// address. It fails only for want of a descriptor.
func IsLocal(ip netip.Addr, link uint32) (bool, error) {
	if local, obvious := obviouslyLocal(ip); obvious {
		return local, nil
	}
	table, _ := Open() // the probe meets the same shortage
	defer table.Close()
	if local, known := table.IsLocal(ip, link); known {
		return local, nil
	}
	return probeLocal(OnLink(ip, link))
}

func obviouslyLocal(ip netip.Addr) (local, obvious bool) {
	return ip.IsLoopback(), ip.IsLoopback() || !ip.IsValid() || ip.IsUnspecified() || ip.IsMulticast()
}

// probeLocal serves where netlink is not allowed. A trial bind alone would be
// fooled by ip_nonlocal_bind. But IPv4 then refuses to connect from a foreign
// address, and IPv6 reaches each of its own addresses from that address.
func probeLocal(ip netip.Addr) (bool, error) {
	var from netip.Addr
	if ip.Is4() {
		from = ip
	}
	const anyPort = 9
	source, err := connectUDP(from, netip.AddrPortFrom(ip, anyPort))
	return err == nil && source.WithZone("") == ip.WithZone(""), onlyShortage(err)
}

// Source returns the address from which the kernel would reach dst.
func Source(dst netip.AddrPort) (netip.Addr, error) {
	if ip := dst.Addr(); ip == netip.AddrFrom4([4]byte{127, 0, 0, 1}) || ip == netip.IPv6Loopback() {
		return ip, nil
	}
	return connectUDP(netip.Addr{}, dst)
}

// OnLink gives a link-local address the zone of a link, unless that is zero.
func OnLink(ip netip.Addr, link uint32) netip.Addr {
	if link == 0 || !ip.IsLinkLocalUnicast() {
		return ip
	}
	return ip.WithZone(strconv.FormatUint(uint64(link), 10))
}

// connectUDP returns the source of a connected socket. It sends nothing.
func connectUDP(from netip.Addr, to netip.AddrPort) (netip.Addr, error) {
	conn, err := net.DialUDP("udp", &net.UDPAddr{IP: from.AsSlice()}, net.UDPAddrFromAddrPort(to))
	if err != nil {
		return netip.Addr{}, errors.Unwrap(err)
	}
	defer func() { _ = conn.Close() }()
	local, _ := conn.LocalAddr().(*net.UDPAddr)
	return local.AddrPort().Addr().Unmap(), nil
}

// onlyShortage drops any error but the lack of a descriptor.
func onlyShortage(err error) error {
	if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
		return err
	}
	return nil
}
