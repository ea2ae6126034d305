package shm

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"
)

// isLocal says whether addr belongs to the calling thread's network namespace.
// zone is the interface of a link-local address.
func isLocal(addr netip.Addr, zone uint32) (bool, error) {
	if local, obvious := obviouslyLocal(addr); obvious {
		return local, nil
	}
	if fd, err := openRouteSocket(); err == nil {
		defer closeAll(fd)
		if local, err := routesLocally(fd, addr, zone); err == nil {
			return local, nil
		}
	}
	return canBind(addr, zone)
}

func obviouslyLocal(addr netip.Addr) (local, obvious bool) {
	return addr.IsLoopback(), addr.IsLoopback() || !addr.IsValid() || addr.IsUnspecified() || addr.IsMulticast()
}

// localAddrs answers as isLocal does for the thread that opened it, on any thread.
type localAddrs struct {
	namespace namespace

	mu sync.Mutex
	// routes is -1 where netlink is not allowed, and after close.
	routes int
}

func (a *localAddrs) open(ns namespace) (err error) {
	a.namespace = ns
	if a.routes, err = openRouteSocket(); outOfDescriptors(err) {
		return err
	}
	return nil
}

func (a *localAddrs) contains(addr netip.Addr, zone uint32) bool {
	if local, obvious := obviouslyLocal(addr); obvious {
		return local
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if local, err := routesLocally(a.routes, addr, zone); err == nil {
		return local
	}
	if currentNamespace() != a.namespace {
		return false
	}
	local, _ := canBind(addr, zone)
	return local
}

func (a *localAddrs) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	closeAll(a.routes)
	a.routes = -1
}

func openRouteSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	return fd, systemError("socket", err)
}

// routesLocally asks the kernel for one route. Unlike a trial bind, it is not
// fooled by ip_nonlocal_bind or a broadcast address.
func routesLocally(fd int, addr netip.Addr, zone uint32) (bool, error) {
	const route, attributes, routeType = unix.SizeofNlMsghdr, unix.SizeofNlMsghdr + unix.SizeofRtMsg, 7
	order := binary.NativeEndian
	request := make([]byte, attributes, 64)
	add := func(kind uint16, value []byte) {
		request = order.AppendUint16(request, uint16(unix.SizeofRtAttr+len(value)))
		request = append(order.AppendUint16(request, kind), value...)
	}
	add(unix.RTA_DST, addr.AsSlice())
	if needsZone(addr) {
		add(unix.RTA_OIF, order.AppendUint32(nil, zone))
	}
	order.PutUint32(request, uint32(len(request)))
	order.PutUint16(request[4:], unix.RTM_GETROUTE)
	order.PutUint16(request[6:], unix.NLM_F_REQUEST)
	request[route], request[route+1] = byte(family(addr)), byte(addr.BitLen())
	if _, err := unix.Write(fd, request); err != nil {
		return false, err
	}

	var reply [attributes]byte // the rest is cut off
	if _, err := unix.Read(fd, reply[:]); err != nil {
		return false, err
	}
	if order.Uint16(reply[4:]) == unix.RTM_NEWROUTE {
		return reply[route+routeType] == unix.RTN_LOCAL, nil
	}
	if errno := unix.Errno(-int32(order.Uint32(reply[route:]))); errors.Is(errno, unix.EOPNOTSUPP) {
		return false, errno
	}
	return false, nil
}

// canBind serves where netlink is not allowed.
func canBind(addr netip.Addr, zone uint32) (bool, error) {
	fd, err := openUDP(addr)
	if outOfDescriptors(err) {
		return false, err
	}
	defer closeAll(fd)
	return unix.Bind(fd, inetSockaddr(netip.AddrPortFrom(addr, 0), zone)) == nil, nil
}
