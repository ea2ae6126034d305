package locate

import (
	"encoding/binary"
	"net"
	"net/netip"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

type link struct {
	kind   string
	master int
}

func (l link) isPair() bool { return l.kind == "veth" || l.kind == "netkit" }

func virtualLinkTo(ip netip.Addr) string {
	interfaces, _ := net.Interfaces()
	var nearest net.Interface
	bits := -1
	for _, i := range interfaces {
		addrs, _ := i.Addrs()
		for _, addr := range addrs {
			subnet, err := netip.ParsePrefix(addr.String())
			if err == nil && subnet.Addr() == ip {
				return ""
			} else if subnet.Contains(ip) && subnet.Bits() > bits && !ip.IsLinkLocalUnicast() {
				nearest, bits = i, subnet.Bits()
			}
		}
	}
	all := links()
	switch l := all[nearest.Index]; {
	case l.isPair():
	case l.kind == "bridge":
		for _, port := range all {
			if port.master == nearest.Index && !port.isPair() {
				return ""
			}
		}
	default:
		return ""
	}
	return all[nearest.Index].kind + " " + nearest.Name
}

// links asks netlink, since /sys may be that of another namespace.
func links() map[int]link {
	all := map[int]link{}
	dump, _ := syscall.NetlinkRIB(unix.RTM_GETLINK, unix.AF_UNSPEC)
	messages, _ := syscall.ParseNetlinkMessage(dump)
	for _, m := range messages {
		attributes, err := syscall.ParseNetlinkRouteAttr(&m)
		if err != nil || m.Header.Type != unix.RTM_NEWLINK {
			continue
		}
		var l link
		for _, a := range attributes {
			switch kind := a.Attr.Type &^ unix.NLA_F_NESTED; {
			case len(a.Value) < 4:
			case kind == unix.IFLA_MASTER:
				l.master = int(binary.NativeEndian.Uint32(a.Value))
			case kind == unix.IFLA_LINKINFO && binary.NativeEndian.Uint16(a.Value[2:]) == unix.IFLA_INFO_KIND: // it comes first
				l.kind, _, _ = strings.Cut(string(a.Value[unix.SizeofRtAttr:]), "\x00")
			}
		}
		const indexOffset = 4 // in struct ifinfomsg
		all[int(binary.NativeEndian.Uint32(m.Data[indexOffset:]))] = l
	}
	return all
}
