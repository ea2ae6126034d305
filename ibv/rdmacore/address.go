//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"

	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// Offsets in abi.Sockaddr.Data, where the port comes first.
const ipv4Offset, ipv6Offset, scopeOffset = 2, 6, 22

func toSockaddr(addr netip.AddrPort) (*abi.Sockaddr, error) {
	var scope uint32
	if ip := addr.Addr(); ip.Zone() != "" {
		var err error
		if scope, err = scopeOf(ip.Zone()); err != nil {
			return nil, err
		}
	} else if ipaddr.NeedsZone(ip) {
		return nil, invalid("link-local address %v needs a zone", ip)
	}
	return sockaddrOn(addr, scope), nil
}

// sockaddrOn takes the index of an interface in place of the zone.
func sockaddrOn(addr netip.AddrPort, link uint32) *abi.Sockaddr {
	raw, ip := &abi.Sockaddr{Family: syscall.AF_INET6}, addr.Addr()
	binary.BigEndian.PutUint16(raw.Data[:], addr.Port())
	if ip.Is4() {
		raw.Family = syscall.AF_INET
		copy(raw.Data[ipv4Offset:], ip.AsSlice())
		return raw
	}
	copy(raw.Data[ipv6Offset:], ip.AsSlice())
	if ipaddr.NeedsZone(ip) {
		binary.NativeEndian.PutUint32(raw.Data[scopeOffset:], link)
	}
	return raw
}

func scopeOf(zone string) (uint32, error) {
	link, err := net.InterfaceByName(zone)
	if err == nil {
		return uint32(link.Index), nil
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index), nil
	}
	return 0, fmt.Errorf("zone %q: %w: %w", zone, syscall.ENODEV, err)
}

// fromSockaddr leaves out the zone, which the kernel gives only at times. The
// result is invalid for a native InfiniBand address.
func fromSockaddr(raw *abi.Sockaddr) netip.AddrPort {
	var ip netip.Addr
	switch raw.Family {
	case syscall.AF_INET:
		ip = netip.AddrFrom4([4]byte(raw.Data[ipv4Offset:]))
	case syscall.AF_INET6:
		ip = netip.AddrFrom16([16]byte(raw.Data[ipv6Offset:])).Unmap()
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(raw.Data[:]))
}

func withIP(addr netip.AddrPort, ip netip.Addr) netip.AddrPort {
	return netip.AddrPortFrom(ip, addr.Port())
}

func unmapped(addr netip.AddrPort) netip.AddrPort { return withIP(addr, addr.Addr().Unmap()) }

// zoned gives a link-local address its zone, and leaves others alone.
func zoned(addr netip.AddrPort, zone string) netip.AddrPort {
	if ipaddr.NeedsZone(addr.Addr()) {
		return withIP(addr, addr.Addr().WithZone(zone))
	}
	return addr
}

// hostAddrs are this host's addresses but for loopback, link-local ones last
// and with their zones.
type hostAddrs []netip.Addr

func readHostAddrs() (hostAddrs, error) {
	addrs, err := readLinkAddrs()
	if err != nil {
		return nil, err
	}
	links, err := net.Interfaces()
	if err != nil {
		return nil, limit.ExplainDescriptors(err)
	}
	names := make(map[uint32]string, len(links))
	for _, link := range links {
		names[uint32(link.Index)] = link.Name
	}
	var global, linkLocal hostAddrs
	for _, addr := range addrs {
		if !ipaddr.NeedsZone(addr.ip) {
			global = append(global, addr.ip)
		} else if name, ok := names[addr.link]; ok {
			linkLocal = append(linkLocal, addr.ip.WithZone(name))
		}
	}
	return append(global, linkLocal...), nil
}

// find returns the host's own form of ip, whatever its zone, or the zero Addr.
func (h hostAddrs) find(ip netip.Addr) netip.Addr {
	for _, own := range h {
		if own.WithZone("") == ip.WithZone("") {
			return own
		}
	}
	return netip.Addr{}
}

func (h hostAddrs) has(ip netip.Addr) bool { return h.find(ip).IsValid() }

// like keeps the addresses of ip's family.
func (h hostAddrs) like(ip netip.Addr) hostAddrs {
	return slices.DeleteFunc(slices.Clone(h), func(own netip.Addr) bool { return own.Is4() != ip.Is4() })
}

// sent says whether a request came from this host. On InfiniBand its IP source
// is only the sender's word, so the GID that replies go to must be ours too.
func (h hostAddrs) sent(request *abi.ID) bool {
	if request.Verbs.Device.Transport == abi.IBV_TRANSPORT_IWARP {
		source := fromSockaddr(&request.Remote).Addr()
		return source.IsLoopback() || h.has(source)
	}
	return h.has(fromSockaddr(&request.Remote).Addr()) &&
		(request.RemoteGID == request.LocalGID || h.has(netip.AddrFrom16(request.RemoteGID).Unmap()))
}
