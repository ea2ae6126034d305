package shm

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/internal/leaf/routes"
)

var errNotLocal = fmt.Errorf("%w: shm reaches this host only: %w", ibv.ErrNoRoute, unix.ENETUNREACH)

// A route is all that tells connections apart, but for the source port. Its
// addresses have no zones.
type route struct {
	namespace namespace
	source    netip.Addr
	target    netip.AddrPort
	// zone is the interface of whichever addresses are link-local, or else zero.
	zone uint32
}

// findRoute chooses the addresses that TCP would, on the calling thread.
func findRoute(source netip.Addr, dst netip.AddrPort) (r route, err error) {
	source, target := source.Unmap(), dst.Addr().Unmap()
	if source.IsUnspecified() {
		source = netip.Addr{}
	}
	if target == netip.IPv4Unspecified() && source.Is4() {
		target = source
	} else if target.IsUnspecified() {
		target = ipaddr.LoopbackLike(target)
	}
	if r.zone, err = zoneOf(target, source); err != nil {
		return r, err
	}
	source, target = source.WithZone(""), target.WithZone("")
	if ipaddr.NeedsZone(target) && r.zone == 0 {
		return r, systemError("connect", unix.EINVAL)
	}
	if local, err := isLocal(target, r.zone); !local {
		return r, cmp.Or(err, errNotLocal)
	}
	r.source, r.target = source, netip.AddrPortFrom(target, dst.Port())
	switch {
	case !source.IsValid():
		r.source, err = sourceFor(r.target, r.zone)
	case source.Is4() != target.Is4():
		err = systemError("bind", unix.EAFNOSUPPORT)
	case source != target:
		err = checkBindable(source, r.zone)
	}
	r.namespace = currentNamespace()
	return r, err
}

func checkBindable(addr netip.Addr, zone uint32) error {
	if ipaddr.NeedsZone(addr) && zone == 0 {
		return systemError("bind", unix.EINVAL)
	}
	local, err := isLocal(addr, zone)
	if err == nil && !local {
		return systemError("bind", unix.EADDRNOTAVAIL)
	}
	return err
}

// sourceFor has the kernel choose the source for a local target.
func sourceFor(target netip.AddrPort, zone uint32) (netip.Addr, error) {
	addr := target.Addr()
	source, err := routes.Source(netip.AddrPortFrom(routes.OnLink(addr, zone), target.Port()))
	if err == nil || outOfDescriptors(err) {
		return source.WithZone(""), limit.ExplainDescriptors(err)
	}
	// IP is forbidden to this process, or the loopback interface is down.
	if addr.IsLoopback() {
		return ipaddr.LoopbackLike(addr), nil
	}
	return addr, nil
}

// zoneOf returns the interface that the first zoned link-local address names, or
// zero. Package net's own table of names knows of one namespace only.
func zoneOf(addrs ...netip.Addr) (uint32, error) {
	for _, addr := range addrs {
		if !ipaddr.NeedsZone(addr) || addr.Zone() == "" {
			continue
		}
		fd, err := openSocket(unix.SOCK_DGRAM)
		if err != nil {
			return 0, err
		}
		request, err := unix.NewIfreq(addr.Zone())
		if err == nil {
			err = unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request)
		}
		closeAll(fd)
		if err == nil {
			return request.Uint32(), nil
		}
		index, _ := strconv.ParseUint(addr.Zone(), 10, 32)
		return uint32(index), nil
	}
	return 0, nil
}

// withZone gives a link-local address the name of its interface, in the
// namespace of the socket.
func (s *socket) withZone(addr netip.Addr, zone uint32) netip.Addr {
	if !ipaddr.NeedsZone(addr) || zone == 0 {
		return addr
	}
	text := strconv.FormatUint(uint64(zone), 10)
	_ = s.file.Raw.Control(func(fd uintptr) {
		var request unix.Ifreq
		if request.SetUint32(zone); unix.IoctlIfreq(int(fd), unix.SIOCGIFNAME, &request) == nil {
			text = request.Name()
		}
	})
	return addr.WithZone(text)
}
