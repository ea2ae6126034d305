package shm

import (
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

// A socketName is a venue at an abstract name.
type socketName struct {
	name    string
	listens bool
}

func (v socketName) Socket() (int, error) {
	fd, addr := must(openSocket(unix.SOCK_SEQPACKET)), &unix.SockaddrUnix{Name: v.name}
	if !v.listens {
		return fd, unix.Connect(fd, addr)
	}
	if err := unix.Bind(fd, addr); err != nil {
		return fd, err
	}
	return fd, unix.Listen(fd, 16)
}

type venuePort struct {
	port
	venue socketName
}

func (o *office) openVenue(p *Provider, addr string) venuePort {
	name := newToken()
	venue := socketName{name: "@" + string(name[:])}
	ln := must(p.Listen(at(addr, 1), ibv.ListenOptions{Path: ibv.Path{Venue: socketName{venue.name, true}}}))
	return venuePort{port{ln, o.serve(ln)}, venue}
}

func (o *office) reachVenue(p *Provider, v venuePort) *link {
	o.t.Helper()
	e, err := p.Resolve(o.t.Context(), v.Addr(), ibv.DialOptions{Source: at("fd00::99", 0), Path: ibv.Path{Venue: v.venue}})
	require.NoError(o.t, err)
	c := o.equip(e)
	_, err = c.Connect(o.t.Context(), c.params(endless))
	require.NoError(o.t, err)
	require.Equal(o.t, c.LocalAddr(), (<-v.accepted).RemoteAddr())
	return e.Device().(*link)
}

func TestVenuesShareALinkThatLeadsNowhereElse(t *testing.T) {
	o, client, server := newOffice(t), newProvider(), newProvider()
	l := o.reachVenue(client, o.openVenue(server, "fd00::1"))
	require.Same(t, l, o.reachVenue(client, o.openVenue(server, "fd00::2")))
	require.Equal(t, ibv.Process{PID: os.Getpid(), UID: os.Geteuid()}, l.Peer())
	require.False(t, l.socket.sameUser)

	local := o.open(server, anyLoopback)
	dialed, _ := o.reach(client, local.Addr(), local)
	require.NotSame(t, l, dialed.Device())

	for _, addr := range []netip.AddrPort{at("::", 1), at("fd00::1", 0)} {
		_, err := server.Listen(addr, ibv.ListenOptions{Path: ibv.Path{Venue: socketName{}}})
		require.ErrorIs(t, err, syscall.EINVAL)
	}
}

func TestLinkWithAnothersNameIsNotJoinedAtAVenue(t *testing.T) {
	o, client, server, relay := newOffice(t), newProvider(), newProvider(), newProvider()
	first, second := o.openVenue(server, "fd00::1"), o.openVenue(server, "fd00::2")
	copied := must(relay.sites.enter(server.sites.all[0].namespace))
	defer copied.leave()
	copied.identity = server.sites.all[0].identity
	lure := o.openVenue(relay, "fd00::3")
	require.Len(t, relay.sites.all, 1)
	onward, lured := o.reachVenue(relay, first), o.reachVenue(client, lure)

	// In a namespace of its own, the relay's socket could have had the name of the client's.
	common := (&socket{file: onward.socket.file}).dialerName(unix.Getsockname)
	client.mu.Lock()
	client.links[lured].name = lured.socket.linkName(common)
	client.mu.Unlock()
	require.NotSame(t, lured, o.reachVenue(client, second))
}
