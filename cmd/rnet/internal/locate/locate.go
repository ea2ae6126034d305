// Package locate finds a server among the network namespaces of this host. It
// reads /proc and the list of interfaces, and sends nothing.
//
// Addresses repeat across namespaces and hosts, so only the other end of an open
// connection proves that a server is here.
package locate

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strconv"
	"time"
)

// UnknownUser is the UID of a server that has closed its sockets.
const UnknownUser = -1

// A Server is a socket of this host, and what can be known of its owner.
type Server struct {
	// Address is the socket's own, in its namespace.
	Address        netip.AddrPort
	OtherNamespace bool
	// Client is the address from which it sees the connection come.
	Client netip.AddrPort
	// OffersSHM says that rnet listens on shm at that port there.
	OffersSHM bool
	// UID is as this process's user namespace shows it.
	UID     int
	Process Process
}

// OtherEnd finds the server's end of a TCP connection that this process holds
// open. It may call reset, which must reset that connection.
func OtherEnd(ctx context.Context, local, remote netip.AddrPort, reset func()) (server Server, found bool) {
	local, remote = Plain(local), Plain(remote)
	all := namespaces()
	if len(all) == 0 {
		return server, false
	}
	// A NAT may change the destination, and give the source another of our
	// addresses, but it keeps the source port if it can.
	sources := all[0].addresses()
	var suspects []suspect
	for _, n := range all {
		if ctx.Err() != nil {
			return server, false
		}
		sockets := n.sockets()
		for _, s := range sockets {
			if s.local == remote && s.remote == local {
				return n.describeEnd(s, sockets), true
			}
			if s.remote.Port() == local.Port() && slices.Contains(sources, s.remote.Addr()) && hasListener(sockets, s.local) {
				suspects = append(suspects, suspect{n, s, n.describeEnd(s, sockets)})
			}
		}
	}
	if len(suspects) > 0 {
		reset()
		server, found = firstToEnd(suspects)
	}
	return server, found
}

// A suspect is a socket that may be the other end, behind a NAT.
type suspect struct {
	in     *namespace
	end    socket
	server Server
}

// firstToEnd tells the connection that was just reset from those that look like it.
func firstToEnd(suspects []suspect) (Server, bool) {
	const looks, pause = 10, 20 * time.Millisecond
	for range looks {
		for _, s := range suspects {
			if !slices.ContainsFunc(s.in.sockets(), func(o socket) bool { return o.local == s.end.local && o.remote == s.end.remote }) {
				return s.server, true
			}
		}
		time.Sleep(pause)
	}
	return Server{}, false
}

func hasListener(sockets []socket, at netip.AddrPort) bool {
	return slices.ContainsFunc(sockets, func(s socket) bool { return s.serves(at) })
}

func (n *namespace) describeEnd(end socket, sockets []socket) Server {
	held := []socket{end}
	for _, s := range sockets {
		if s.serves(end.local) {
			held = append(held, s)
		}
	}
	server := n.describe(end.local, held...)
	server.Client = end.remote
	return server
}

// Listener finds the TCP listener for an address of this namespace.
func Listener(at netip.AddrPort) (Server, bool) {
	if all := namespaces(); len(all) > 0 {
		for _, s := range all[0].sockets() {
			if s.serves(Plain(at)) {
				return all[0].describe(s.local, s), true
			}
		}
	}
	return Server{}, false
}

// An Unreached listener is in another namespace.
type Unreached struct {
	Server
	// Addresses are those of its namespace, without loopback.
	Addresses []netip.Addr
	// Member is a process of its namespace: its own, if that is known.
	Member Process
}

// Meant lists the listeners at which a refused dial may have been aimed. For a
// loopback address, those are the ones on that port in other namespaces. For the
// address of a neighbouring namespace, they are on that port of its loopback.
func Meant(ctx context.Context, to netip.AddrPort) (found []Unreached) {
	to = Plain(to)
	fromLoopback := to.Addr().IsLoopback()
	if !fromLoopback && virtualLinkTo(to.Addr()) == "" {
		return nil
	}
	for _, n := range namespaces() {
		if n.own || ctx.Err() != nil || !fromLoopback && !slices.Contains(n.addresses(), to.Addr()) {
			continue
		}
		for _, s := range n.sockets() {
			if s.listens && s.local.Port() == to.Port() && (fromLoopback || s.local.Addr().IsLoopback()) {
				server := n.describe(s.local, s)
				found = append(found, Unreached{server, n.addresses(), cmp.Or(server.Process, n.members[0])})
				break
			}
		}
	}
	return found
}

// PublishedAs returns where Docker's proxy sends the connections that it accepts
// at an address of this namespace. Its command line says so to every user.
func PublishedAs(at netip.AddrPort) (container netip.AddrPort, found bool) {
	at = Plain(at)
	for _, n := range namespaces() {
		for _, p := range n.members {
			if !n.own || p.Name() != "docker-proxy" || p.flag("-proto") != "tcp" || p.flag("-host-port") != strconv.Itoa(int(at.Port())) {
				continue
			}
			host, _ := netip.ParseAddr(p.flag("-host-ip"))
			ip, _ := netip.ParseAddr(p.flag("-container-ip"))
			port, err := strconv.ParseUint(p.flag("-container-port"), 10, 16)
			if err == nil && ip.IsValid() && (host == at.Addr() || host.IsUnspecified() && host.Is4() == at.Addr().Is4()) {
				return netip.AddrPortFrom(ip, uint16(port)), true
			}
		}
	}
	return container, false
}

// LinkTo names the interface on whose subnet another's address lies, if that is of
// a kind that usually stays within a host: one end of a pair, or a bridge of those.
func LinkTo(ip netip.Addr) string { return virtualLinkTo(ip.Unmap().WithZone("")) }
