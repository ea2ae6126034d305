package locate

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// A socket is a line of /proc/net/tcp or tcp6.
type socket struct {
	local, remote netip.AddrPort
	listens       bool
	uid           int
	// inode is "0" until a process has accepted it, and once that has closed it.
	inode string
}

func parseSockets(table string) (sockets []socket) {
	const listenState = "0A"
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) < 10 {
			continue
		}
		s := socket{local: parseEnd(fields[1]), remote: parseEnd(fields[2]), listens: fields[3] == listenState, inode: fields[9]}
		var err error
		if s.uid, err = strconv.Atoi(fields[7]); err == nil && s.local.IsValid() {
			sockets = append(sockets, s)
		}
	}
	return sockets
}

// parseEnd reads an address that is printed as 32-bit words of the host, and a port.
func parseEnd(text string) netip.AddrPort {
	words, portText, _ := strings.Cut(text, ":")
	var raw []byte
	for ; len(words) >= 8; words = words[8:] {
		word, err := strconv.ParseUint(words[:8], 16, 32)
		if err != nil {
			return netip.AddrPort{}
		}
		raw = binary.NativeEndian.AppendUint32(raw, uint32(word))
	}
	ip, ok := netip.AddrFromSlice(raw)
	port, err := strconv.ParseUint(portText, 16, 16)
	if !ok || err != nil {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ip.Unmap(), uint16(port))
}

// serves reports whether s is a listener that a connection to an address may have
// come from. The table does not say whether one on :: takes IPv4 too.
func (s socket) serves(to netip.AddrPort) bool {
	ip := s.local.Addr()
	return s.listens && s.local.Port() == to.Port() && (ip == to.Addr() || ip.IsUnspecified() && (ip.Is6() || to.Addr().Is4()))
}

func (s socket) linkName() string { return fmt.Sprintf("socket:[%s]", s.inode) }

// Plain writes an address as a [Server] has it: unmapped, and with no zone.
func Plain(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap().WithZone(""), a.Port())
}
