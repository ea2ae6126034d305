package locate

import (
	"fmt"
	"net/netip"

	"github.com/rsock-go/rnet/cmd/rnet/internal/proctcp"
)

// A socket is a line of /proc/net/tcp or tcp6.
type socket struct {
	local, remote netip.AddrPort
	listens       bool
	uid           int
	inode         uint64 // zero if no process holds it
}

func parseSockets(tables string) (sockets []socket) {
	const listenState = 10
	for s := range proctcp.Parse(tables) {
		sockets = append(sockets, socket{s.Local, s.Remote, s.State == listenState, s.UID, s.Inode})
	}
	return sockets
}

// serves reports whether s is a listener that a connection to an address may have
// come from. The table does not say whether one on :: takes IPv4 too.
func (s socket) serves(to netip.AddrPort) bool {
	ip := s.local.Addr()
	return s.listens && s.local.Port() == to.Port() && (ip == to.Addr() || ip.IsUnspecified() && (ip.Is6() || to.Addr().Is4()))
}

func (s socket) linkName() string { return fmt.Sprintf("socket:[%d]", s.inode) }

// Plain writes an address as a [Server] has it: unmapped, and with no zone.
func Plain(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap().WithZone(""), a.Port())
}
