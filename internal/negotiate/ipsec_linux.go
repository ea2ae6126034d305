package negotiate

import (
	"net"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/routes"
)

// packetSizes are what a connection's TCP_INFO shows of its way out.
//
// Policies cannot be read without privilege. But every transform adds a header,
// so the kernel gives a protected socket a smaller MTU than the route that its
// packets finally take, and still advertises that route's segment size. This
// holds for a policy of the host or of the socket, in either mode.
type packetSizes struct {
	// mtu is the socket's own. advertised is the packet that its MSS stands for.
	mtu, advertised int
}

const (
	// maxIPv4Packet also caps the MTU of a loopback route.
	maxIPv4Packet = 1<<16 - 1
	// timestampSize is taken off the MSS of a connection that uses timestamps.
	timestampSize = 12
)

var ipsecLinkKinds = []string{"xfrm", "vti", "vti6"}

func (s packetSizes) showIPsec(r routes.Route) bool {
	// A tunnel's header can hide under a route with a lowered MTU, and the MSS
	// gives it away unless that is clamped too. Doubt counts as protection.
	clamped := s.advertised+timestampSize < min(s.mtu, maxIPv4Packet)
	return s.mtu < min(r.MTU, maxIPv4Packet) || s.mtu < s.advertised ||
		clamped && r.MTU < r.LinkMTU || slices.Contains(ipsecLinkKinds, r.LinkKind)
}

// underIPsec reports whether IPsec protects what tcp sends. What it receives is
// for the peer to check.
func underIPsec(table *routes.Table, tcp *net.TCPConn) bool {
	from, to := canonical(addrPortOf(tcp.LocalAddr())), canonical(addrPortOf(tcp.RemoteAddr()))
	headers := 60
	if to.Addr().Is4() {
		headers = 40
	}
	var (
		sizes packetSizes
		link  int
	)
	control(tcp, func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			sizes = packetSizes{int(info.Pmtu), int(info.Advmss) + headers}
		}
		link, _ = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX)
		peer, _ := unix.Getpeername(fd)
		if peer, ok := peer.(*unix.SockaddrInet6); ok && peer.ZoneId != 0 {
			link = int(peer.ZoneId)
		}
	})
	// A sandbox that reports no MTU has no IPsec of its own.
	return sizes.mtu > 0 && sizes.showIPsec(table.Lookup(from, to, uint32(link)))
}
