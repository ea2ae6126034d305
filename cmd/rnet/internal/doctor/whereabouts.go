package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/cmd/rnet/internal/locate"
)

const (
	serverCheck = "server"
	ownAddress  = "the server's own address, which clients must dial too"
	// maxListed bounds the listeners that a report names.
	maxListed = 4
)

// unseenServer is one of which nothing is known, so nothing is held against it.
var unseenServer = locate.Server{UID: locate.UnknownUser, OffersSHM: true}

// checkWhereabouts says where on this host the server of an open connection is, if
// that keeps it from shm. why is shm's cause, or nil. It reports whether it is sure.
// It may reset the connection.
func (r *Report) checkWhereabouts(ctx context.Context, conn rnet.Conn, why error) (sure bool) {
	local, remote := endpoint.AddrPort(conn.LocalAddr()), endpoint.AddrPort(conn.RemoteAddr())
	server, found := locate.OtherEnd(ctx, local, remote, func() { endpoint.Reset(conn) })
	switch {
	case found && server.Address != locate.Plain(remote):
		r.explainNAT(server, "leads there from "+remote.String(), dialFix(server.Address, ownAddress))
	case found && server.Client != locate.Plain(local):
		r.explainNAT(server, fmt.Sprintf("changes this end's address from %v to %v", local.Addr(), server.Client.Addr()),
			"sudo nft list ruleset  # or iptables-save: leave this traffic out of the snat or masquerade rule")
	case found && server.OtherNamespace:
		detail, fix := shareFolder(server)
		if len(fix) == 0 {
			fix = []string{"rnet doctor -require shm  # where the server runs, as its user: it checks the folder"}
		}
		r.problem(serverCheck, Warn, OtherNamespace,
			fmt.Sprintf("the server is on this host, in another network namespace%s%s", inParentheses(server), detail), fix...)
	case deniesUser(why):
		r.explainUser(server, found, why)
	case found:
		return !server.OffersSHM && r.explainPublished(remote)
	default:
		r.explainHidden(remote)
		return false
	}
	return true
}

func (r *Report) explainNAT(server locate.Server, effect, avoid string) {
	var place, detail string
	fix := []string{avoid}
	if server.OtherNamespace {
		var share []string
		detail, share = shareFolder(server)
		place, fix = " in another network namespace", append(share, fix...)
	}
	r.problem(serverCheck, Warn, BehindNAT, fmt.Sprintf("the server is on this host, at %v%s%s. A NAT %s, and shm does not cross a NAT%s",
		server.Address, place, inParentheses(server), effect, detail), fix...)
}

func (r *Report) explainPublished(dialed netip.AddrPort) bool {
	container, found := locate.PublishedAs(dialed)
	if found {
		_, fix := shareFolder(unseenServer)
		r.problem(serverCheck, Warn, BehindNAT,
			fmt.Sprintf("%v is a published port: docker-proxy relays it to %v in a container of this host, and shm does not cross a proxy", dialed, container),
			append(fix, dialFix(container, ownAddress))...)
	}
	return found
}

// explainHidden gives the signs that a server is near, where /proc does not show it.
func (r *Report) explainHidden(dialed netip.AddrPort) {
	listed := listedInFolder(ownFolder())
	// A listener that is listed has been asked, and the dial's reason gives the outcome.
	if locate.SeesWholeHost() || slices.Contains(listed, dialed) {
		return
	}
	if link := locate.LinkTo(dialed.Addr()); link != "" {
		detail, fix := shareFolder(unseenServer)
		r.problem(serverCheck, Warn, MaybeThisHost, fmt.Sprintf("the server may be on this host, in another network namespace: "+
			"it is a neighbour on %s, and /proc hides other processes here%s", link, detail), append(fix, dialFix(dialed, "on the host, to be sure"))...)
	}
	if len(listed) > 0 {
		r.problem(serverCheck, Warn, MaybeThisHost, fmt.Sprintf("the shared folder has no listener at %v, but names %s. "+
			"If one is the server, a NAT leads there, as from a published port or a Service address, and shm does not cross a NAT", dialed, someOf(listed, dialed.Port())),
			"rnet doctor SERVER:PORT  # the server's own address; in Kubernetes, a headless Service gives it")
	}
}

// someOf lists addresses, and first those on a port.
func someOf(addrs []netip.AddrPort, port uint16) string {
	var first, rest []string
	for _, a := range addrs {
		if a.Port() == port {
			first = append(first, a.String())
		} else {
			rest = append(rest, a.String())
		}
	}
	all := slices.Concat(first, rest)
	if len(all) > maxListed {
		all = append(all[:maxListed], fmt.Sprintf("and %d more", len(all)-maxListed))
	}
	return strings.Join(all, ", ")
}

// checkRefusal looks for the server of a dial that failed, and reports whether
// what it found is surely the cause.
func (r *Report) checkRefusal(ctx context.Context, to endpoint.Address, err error) (sure bool) {
	op, ok := errors.AsType[*net.OpError](err)
	if !ok {
		return false
	}
	dialed := endpoint.AddrPort(op.Addr)
	if ip := dialed.Addr(); ip == netip.IPv6Unspecified() { // a dial to no host goes to loopback
		dialed = netip.AddrPortFrom(netip.IPv6Loopback(), dialed.Port())
	} else if !ip.IsValid() || ip.IsUnspecified() {
		dialed = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), dialed.Port())
	}
	why, forbidsTCP := errors.AsType[*rnet.FallbackError](err)
	if forbidsTCP {
		err = why.Cause(rnet.SHM)
	}
	if deniesUser(err) {
		server, found := locate.Listener(dialed)
		r.explainUser(server, found && to.Negotiates(), err)
		return true
	}
	if forbidsTCP || to.Network == "shm" {
		if link := locate.LinkTo(dialed.Addr()); link != "" {
			r.problem(serverCheck, Warn, MaybeThisHost, "the server may be on this host, in another network namespace: it is a neighbour on "+link+
				". Only network tcp takes shm there, through a folder that both ends share", dialFix(dialed, "with kernel TCP allowed, to be sure"))
		}
		return false
	}
	if _, listens := locate.Listener(dialed); listens || !to.Negotiates() || !errors.Is(err, syscall.ECONNREFUSED) {
		return false
	}
	meant := locate.Meant(ctx, dialed)
	for _, listener := range meant[:min(len(meant), maxListed)] {
		r.explainUnreached(listener, dialed)
	}
	return false
}

func (r *Report) explainUnreached(l locate.Unreached, dialed netip.AddrPort) {
	at, own := l.Address, "ADDRESS"
	if !dialed.Addr().IsLoopback() {
		own = dialed.Addr().String()
	} else if at.Addr().IsGlobalUnicast() {
		own = at.Addr().String()
	} else if len(l.Addresses) > 0 {
		own = l.Addresses[0].String()
	}
	own = net.JoinHostPort(own, fmt.Sprint(at.Port()))
	var fix []string
	if at.Addr().IsLoopback() {
		fix = []string{
			fmt.Sprintf("sudo nsenter -t %d -n %s", l.Member, dialFix(at, "run the client in that namespace; Docker: --network container:NAME")),
			"# or have the server listen on " + own + ", and then:",
		}
	}
	r.problem(serverCheck, Warn, OtherLoopback,
		fmt.Sprintf("a server listens on %v in another network namespace of this host%s, and each namespace has a loopback of its own", at, inParentheses(l.Server)),
		append(fix, "rnet doctor "+shellWord(own)+"  # the address of its namespace")...)
}

func dialFix(to netip.AddrPort, comment string) string {
	return "rnet doctor " + shellWord(to.String()) + "  # " + comment
}

// inParentheses names as much of a server as is known.
func inParentheses(s locate.Server) string {
	var process, user string
	if s.Process != 0 {
		process = fmt.Sprintf("%d %q", s.Process, s.Process.Name())
	}
	if s.UID != locate.UnknownUser {
		user = userName(s.UID)
	}
	if known := joinKnown("process ", process, "", user); known != "" {
		return " (" + known + ")"
	}
	return ""
}
