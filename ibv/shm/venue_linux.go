package shm

import (
	"crypto/sha256"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// venueNamespace has every listener at an [ibv.Venue], and no other. So a link that
// was made at a venue leads to no listener that checks users or addresses.
const venueNamespace namespace = "venue"

func checkVenueAddr(addr netip.AddrPort) error {
	if ip := addr.Addr(); !ip.IsGlobalUnicast() || ip.Zone() != "" || ip.Is4In6() || addr.Port() == 0 {
		return invalid("%v cannot be the address of a Venue", addr)
	}
	return nil
}

// takeVenue takes the place of bind.
func (ln *listener) takeVenue(addr netip.AddrPort, venue ibv.Venue) error {
	if err := checkVenueAddr(addr); err != nil {
		return err
	}
	fd, err := venue.Socket()
	if err != nil {
		return err
	}
	b := &binding{claim: -1}
	if b.socket, err = newSocket(fd, false); err != nil {
		return err
	}
	ration.Descriptors.Charge(b.descriptors())
	b.socket.venue, ln.binding = addr, b
	ln.addr, ln.place.name = addr, name{addr.Addr(), addr.Port()}
	return nil
}

// venueRoute takes the place of findRoute.
func venueRoute(source netip.Addr, dst netip.AddrPort) (route, error) {
	if !source.IsValid() || source.IsUnspecified() {
		source = dst.Addr()
	}
	return route{namespace: venueNamespace, source: source.Unmap().WithZone(""), target: dst}, checkVenueAddr(dst)
}

// reach is connect, unless there is a venue.
func reach(dst netip.AddrPort, venue ibv.Venue) (*socket, name, error) {
	if venue == nil {
		return connect(dst)
	}
	fd, err := venue.Socket()
	if errors.Is(err, unix.EAGAIN) {
		err = refusedBacklog.err()
	}
	if err != nil {
		return nil, name{}, err
	}
	if err := nameDialerSocket(fd); err != nil {
		closePassed([]int{fd})
		return nil, name{}, err
	}
	s, err := newSocket(fd, false)
	if err == nil {
		s.venue = dst
	}
	return s, name{dst.Addr(), dst.Port()}, err
}

// linkName is the name of a link whose dialer's socket has the given one. In another
// network namespace any socket can have that too. So a listener that is asked to join
// a link also vouches for the venue at which it was made, or it could be led to a relay.
func (s *socket) linkName(dialer token) token {
	if !s.venue.IsValid() {
		return dialer
	}
	ip := s.venue.Addr().As16()
	sum := sha256.Sum256(append(append(dialer[:], ip[:]...), byte(s.venue.Port()>>8), byte(s.venue.Port())))
	return token(sum[:])
}

// admitAtVenue leaves the choice of users to whoever has let the peer reach the socket. One
// of the same user is still a stranger, which in another container has no access to this process.
func admitAtVenue(s *socket, peer *unix.Ucred) error {
	unknown, err := mayBeUnmappedUser(peer.Uid)
	if s.process = (ibv.Process{PID: int(peer.Pid), UID: int(peer.Uid)}); unknown {
		s.process.UID = -1
	}
	return err
}
