package routes

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

// A Table answers for the network namespace in which it was opened, on
// whichever thread it is asked.
type Table struct {
	mu sync.Mutex
	fd int // negative where netlink is not allowed, and once closed
	// release, if set, takes the place of closing fd, which other tables use too.
	release func()
	// asking keeps each reply with its request, among the tables that use fd.
	asking *sync.Mutex
}

// Open always returns a table, which knows nothing if the process may not use
// netlink. Only the lack of a descriptor is reported too.
func Open() (*Table, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		fd = -1
	}
	return &Table{fd: fd, asking: new(sync.Mutex)}, onlyShortage(os.NewSyscallError("socket", err))
}

// Close may be called twice, and on nil.
func (t *Table) Close() {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.fd < 0:
	case t.release != nil:
		t.release()
	default:
		_ = unix.Close(t.fd)
	}
	t.fd = -1
}

// ask returns the body of the one reply, which the kernel has queued by the
// time that the request is written.
func (t *Table) ask(kind uint16, body []byte) ([]byte, error) {
	request := append(make([]byte, unix.SizeofNlMsghdr), body...)
	native.PutUint32(request, uint32(len(request)))
	native.PutUint16(request[4:], kind)
	native.PutUint16(request[6:], unix.NLM_F_REQUEST)
	reply := make([]byte, 8<<10)

	t.mu.Lock()
	defer t.mu.Unlock()
	t.asking.Lock()
	defer t.asking.Unlock()
	if _, err := unix.Write(t.fd, request); err != nil {
		return nil, errors.ErrUnsupported
	}
	n, err := unix.Read(t.fd, reply)
	switch {
	case err != nil || n < unix.SizeofNlMsghdr+unix.SizeofIfInfomsg:
		return nil, errors.ErrUnsupported
	case native.Uint16(reply[4:]) == unix.NLMSG_ERROR:
		return nil, syscall.Errno(-int32(native.Uint32(reply[unix.SizeofNlMsghdr:])))
	}
	return reply[unix.SizeofNlMsghdr:n], nil
}

func appendAttribute(b []byte, kind uint16, value []byte) []byte {
	b = native.AppendUint16(native.AppendUint16(b, uint16(unix.SizeofRtAttr+len(value))), kind)
	return append(append(b, value...), make([]byte, -len(value)&3)...)
}

// attribute follows a path of nested attributes. It returns nil for a missing one.
func attribute(b []byte, path ...uint16) []byte {
	if len(path) == 0 {
		return b
	}
	for len(b) >= unix.SizeofRtAttr {
		size := int(native.Uint16(b))
		if size < unix.SizeofRtAttr || size > len(b) {
			break
		}
		if native.Uint16(b[2:])&^unix.NLA_F_NESTED == path[0] {
			return attribute(b[unix.SizeofRtAttr:size], path[1:]...)
		}
		b = b[min((size+3)&^3, len(b)):]
	}
	return nil
}

// word returns the 32-bit number at an index, or zero past the end.
func word(b []byte, index int) int {
	if len(b) < 4*(index+1) {
		return 0
	}
	return int(native.Uint32(b[4*index:]))
}

func routeRequest(to netip.Addr) []byte {
	request := make([]byte, unix.SizeofRtMsg)
	request[0], request[1] = unix.AF_INET6, byte(to.BitLen())
	if to.Is4() {
		request[0] = unix.AF_INET
	}
	return appendAttribute(request, unix.RTA_DST, to.AsSlice())
}

// IsLocal reports whether the table's namespace has ip, if the kernel will say.
// link is that of a link-local address.
func (t *Table) IsLocal(ip netip.Addr, link uint32) (local, known bool) {
	if local, obvious := obviouslyLocal(ip); obvious {
		return local, true
	}
	request := routeRequest(ip)
	if ip.Is6() && ip.IsLinkLocalUnicast() {
		request = appendAttribute(request, unix.RTA_OIF, native.AppendUint32(nil, link))
	}
	const routeType = 7 // its place in struct rtmsg
	reply, err := t.ask(unix.RTM_GETROUTE, request)
	return err == nil && reply[routeType] == unix.RTN_LOCAL, !errors.Is(err, errors.ErrUnsupported)
}

// A Route is the way of a connection's packets as it would be without IPsec.
// It is zero where the kernel does not say.
type Route struct {
	MTU, LinkMTU int
	LinkKind     string
}

// Lookup takes the link or VRF that the connection is tied to, or zero.
func (t *Table) Lookup(from, to netip.AddrPort, tiedTo uint32) Route {
	request := appendAttribute(routeRequest(to.Addr()), unix.RTA_SRC, from.Addr().AsSlice())
	request[2] = byte(from.Addr().BitLen())
	request = appendAttribute(request, unix.RTA_OIF, native.AppendUint32(nil, tiedTo))
	request = appendAttribute(request, unix.RTA_IP_PROTO, []byte{unix.IPPROTO_TCP})
	request = appendAttribute(request, unix.RTA_SPORT, binary.BigEndian.AppendUint16(nil, from.Port()))
	request = appendAttribute(request, unix.RTA_DPORT, binary.BigEndian.AppendUint16(nil, to.Port()))
	found, err := t.ask(unix.RTM_GETROUTE, request)
	if err != nil {
		return Route{}
	}
	found = found[unix.SizeofRtMsg:]

	const skipStatistics, ipv6MTU = 1 << 3, 2 // RTEXT_FILTER_SKIP_STATS and DEVCONF_MTU6
	request = make([]byte, unix.SizeofIfInfomsg)
	copy(request[4:8], attribute(found, unix.RTA_OIF))
	link, err := t.ask(unix.RTM_GETLINK, appendAttribute(request, unix.IFLA_EXT_MASK, native.AppendUint32(nil, skipStatistics)))
	if err != nil {
		return Route{}
	}
	link = link[unix.SizeofIfInfomsg:]

	r := Route{
		MTU:      word(attribute(found, unix.RTA_METRICS, unix.RTAX_MTU), 0),
		LinkMTU:  word(attribute(link, unix.IFLA_MTU), 0),
		LinkKind: string(bytes.TrimRight(attribute(link, unix.IFLA_LINKINFO, unix.IFLA_INFO_KIND), "\x00")),
	}
	if mtu := word(attribute(link, unix.IFLA_AF_SPEC, unix.AF_INET6, unix.IFLA_INET6_CONF), ipv6MTU); mtu > 0 && to.Addr().Is6() {
		r.LinkMTU = mtu
	}
	if r.MTU == 0 {
		r.MTU = r.LinkMTU
	}
	return r
}
