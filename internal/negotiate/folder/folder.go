// Package folder lets the ends of a TCP connection find each other from different
// network namespaces, through Unix sockets in a folder that both can reach.
// docs/anchor.md specifies it.
//
// A listener puts up a sign for each of its addresses. A dialer knocks at every sign
// for its destination, and the listener that has the connection promises a greeting.
// Anyone may have put up a sign, so nothing that matters is told there. The greeting,
// which comes over TCP, names the [Door] at which the path is made.
//
// # Files
//
//   - Both ends: names and message are the formats, and dir makes, reaches and removes sockets.
//   - The dialer: listing finds the signs, and knocks asks at them.
//   - The listener: lobby holds the socket, signs keeps its names up,
//     addresses says which a wildcard needs, visitors answers the knocks, and
//     connections asks the kernel about them.
//   - door is where links are made.
package folder

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Why a connection gets no path through a folder.
var (
	ErrNoSign    = errors.New("no listener has this address")
	ErrDisowned  = errors.New("the connection has not reached the listener that has this address: a NAT or proxy is in the way, or the address is another server's too")
	ErrNoKnock   = errors.New("no dialer in the folder has the addresses that this connection has here: a NAT is in the way, the client has another folder, or too many dials were under way")
	ErrUnnamed   = errors.New("the client has not named it in the folder in time")
	ErrWithdrawn = errors.New("the client no longer expects a greeting")

	errUngreeted  = errors.New("the server has answered without a greeting: a NAT or proxy is in the way, or the address is another server's too")
	errTurnedAway = errors.New("the listener has closed, has no room for another dial, or has met another with the same addresses")
)

// Folders is one process's state in all the folders that it uses. The zero value works.
type Folders struct {
	// mu guards listings, and is not held during a call to the file system.
	mu       sync.Mutex
	listings map[string]*listing
	sweeping atomic.Bool

	// posting is held while a listener comes or goes.
	posting sync.Mutex
	lobbies map[lobbyKey]*lobby
}

// A lobbyKey is a folder as used from one network namespace.
type lobbyKey struct {
	path  string
	netns uint64
}

// A Flow is a TCP connection's addresses, with IPv4 unmapped and no zones.
type Flow struct{ Source, Destination netip.AddrPort }

// A Service is what a listener accepts.
type Service struct {
	Addr     netip.AddrPort
	IPv6Only bool
	// Bare says that it forbids TCP.
	Bare bool
}

func (s Service) serves(dst netip.AddrPort) bool {
	switch own := s.Addr.Addr(); {
	case dst.Port() != s.Addr.Port():
		return false
	case !own.IsUnspecified():
		return own == dst.Addr()
	case own.Is4():
		return dst.Addr().Is4()
	}
	return !s.IPv6Only || dst.Addr().Is6()
}

// Reaches reports whether an address means the same from another namespace, and so may have a sign.
func Reaches(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() || addr.Is4() && addr.IsLinkLocalUnicast()
}

// Lifetime is how long a listener holds a knock, and then remembers it. So a
// connection that is older must not be greeted.
const Lifetime = 10 * time.Second

// A Promise is a listener's word that it will greet a connection.
type Promise struct {
	// Bare says that the dialer forbids TCP.
	Bare bool

	// standing counts the knocks that have had it, under the lobby's lock.
	standing int
	// greetings are those that they have named as they ended.
	greetings []GreetingID
	done      chan struct{}
}

// A GreetingID is the public part of a greeting.
type GreetingID = [8]byte

// WentAstray reports, once Done is closed, that only the dialers of other greetings have
// had the promise. The connection's own was about to name the same addresses.
func (p *Promise) WentAstray(own GreetingID) bool {
	return len(p.greetings) > 0 && !slices.Contains(p.greetings, own)
}

// Done is closed once each dialer that has had the promise has its path, or has given up.
func (p *Promise) Done() <-chan struct{} { return p.done }
