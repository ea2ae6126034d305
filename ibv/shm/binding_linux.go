package shm

import (
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// maxExactListeners bounds the claims of one family on a port.
const maxExactListeners = 256

// A name is where a listener is found. No address stands for both families.
type name struct {
	addr netip.Addr
	port uint16
}

// A place is a name in a network namespace.
type place struct {
	namespace namespace
	name
}

func listenerName(addr netip.AddrPort, ipv6Only bool) name {
	if addr.Addr() == netip.IPv6Unspecified() && !ipv6Only {
		return name{port: addr.Port()}
	}
	return name{addr.Addr().WithZone(""), addr.Port()}
}

// candidates are the names that may serve dst, in the order to try them.
func candidates(dst netip.AddrPort) [3]name {
	return [3]name{{dst.Addr(), dst.Port()}, {port: dst.Port()}, {ipaddr.WildcardLike(dst.Addr()), dst.Port()}}
}

func (n name) wildcard() bool { return !n.addr.IsValid() || n.addr.IsUnspecified() }

func (n name) sockaddr() *unix.SockaddrUnix {
	if !n.addr.IsValid() {
		return n.under("*")
	}
	return n.under(n.addr.String())
}

func (n name) under(leaf string) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@rnet-shm/" + strconv.Itoa(int(n.port)) + "/" + leaf}
}

// rivals are the names that cannot share a port with n, but for those that have a claim.
func (n name) rivals() []name {
	at := func(addr netip.Addr) name { return name{addr, n.port} }
	switch any4, any6 := netip.IPv4Unspecified(), netip.IPv6Unspecified(); {
	case !n.addr.IsValid():
		return []name{at(any4), at(any6), at(ipaddr.LoopbackLike(any4)), at(ipaddr.LoopbackLike(any6))}
	case n.wildcard():
		return []name{{port: n.port}, at(ipaddr.LoopbackLike(n.addr))}
	}
	return []name{{port: n.port}, at(ipaddr.WildcardLike(n.addr))}
}

// needsClaim says that n is not among the rivals of any name.
func (n name) needsClaim() bool { return !n.wildcard() && n.addr != ipaddr.LoopbackLike(n.addr) }

// claims yields those of n's port, in the families that it serves.
func (n name) claims(yield func(*unix.SockaddrUnix) bool) {
	for i := range maxExactListeners {
		number := strconv.Itoa(i)
		if !n.addr.Is6() && !yield(n.under("claim4/"+number)) || !n.addr.Is4() && !yield(n.under("claim6/"+number)) {
			return
		}
	}
}

// A binding holds a name, and keeps wildcard and exact listeners off each other's port.
// Abstract names cannot be listed, so a listener whose address others cannot guess holds
// one of a fixed set of claims too. Each side can be found before its last look: of two
// that race, at least one sees the other.
type binding struct {
	socket *socket
	claim  int // or -1
}

func bind(n name) (*binding, error) {
	b := &binding{claim: -1}
	fd, err := openSocket(unix.SOCK_SEQPACKET)
	if err != nil {
		return nil, err
	}
	passCred := peerCredUnreliable(fd)
	if err = b.listen(fd, n); err != nil {
		closeAll(fd)
	} else {
		b.socket, err = newSocket(fd, passCred)
	}
	if err != nil {
		closeAll(b.claim)
		return nil, err
	}
	ration.Descriptors.Charge(b.descriptors())
	return b, nil
}

func (b *binding) listen(fd int, n name) error {
	if err := unix.Bind(fd, n.sockaddr()); err != nil {
		return systemError("bind", err)
	}
	// This first look keeps a name that must fail from drawing a rival's dialers.
	if err := checkNames(n.rivals()); err != nil {
		return err
	}
	if n.needsClaim() {
		if err := b.takeClaim(n); err != nil {
			return err
		}
	}
	if err := unix.Listen(fd, maxLinks); err != nil {
		return systemError("listen", err)
	}
	return checkRivals(n)
}

func (b *binding) takeClaim(n name) (err error) {
	if b.claim, err = openSocket(unix.SOCK_DGRAM); err != nil {
		return err
	}
	// Nobody may queue datagrams on a claim.
	_ = unix.Shutdown(b.claim, unix.SHUT_RD)
	for claim := range n.claims {
		if err = unix.Bind(b.claim, claim); !errors.Is(err, unix.EADDRINUSE) {
			return systemError("bind", err)
		}
	}
	return fmt.Errorf("shm: the port has its limit of %d listeners: %w", maxExactListeners, err)
}

func (b *binding) descriptors() int64 {
	if b.claim < 0 {
		return 1
	}
	return 2
}

func (b *binding) close() {
	b.socket.close()
	closeAll(b.claim)
	ration.Descriptors.Give(b.descriptors())
}

// checkUnbound fails with EADDRINUSE if a listener has the port of a source.
func checkUnbound(source netip.AddrPort) error {
	n := name{source.Addr(), source.Port()}
	if err := checkNames([]name{n}); err != nil {
		return err
	}
	return checkRivals(n)
}

func checkRivals(n name) error {
	if err := checkNames(n.rivals()); err != nil || !n.wildcard() {
		return err
	}
	return checkVacant(unix.SOCK_DGRAM, n.claims)
}

func checkNames(names []name) error {
	var addrs []*unix.SockaddrUnix
	for _, n := range names {
		addrs = append(addrs, n.sockaddr())
	}
	return checkVacant(unix.SOCK_SEQPACKET, slices.Values(addrs))
}

// checkVacant fails with EADDRINUSE if a socket of this kind answers at one of addrs.
func checkVacant(kind int, addrs iter.Seq[*unix.SockaddrUnix]) error {
	probe, err := openSocket(kind)
	if err != nil {
		return err
	}
	for addr := range addrs {
		if err = unix.Connect(probe, addr); !errors.Is(err, unix.ECONNREFUSED) {
			break
		}
	}
	if err == nil {
		closePassed([]int{probe}) // a listener may have sent it descriptors
	} else {
		closeAll(probe)
	}
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return nil
	case err == nil || errors.Is(err, unix.EAGAIN):
		err = unix.EADDRINUSE
	}
	return systemError("bind", err)
}

// connect reaches the listener that serves dst. It never waits.
func connect(dst netip.AddrPort) (*socket, name, error) {
	fd, err := openSocket(unix.SOCK_SEQPACKET)
	if err != nil {
		return nil, name{}, err
	}
	if err := nameDialerSocket(fd); err != nil {
		closeAll(fd)
		return nil, name{}, err
	}
	passCred := peerCredUnreliable(fd)
	if passCred {
		enablePassCred(fd)
	}
	for _, n := range candidates(dst) {
		if err = unix.Connect(fd, n.sockaddr()); err == nil {
			s, err := newSocket(fd, passCred)
			return s, n, err
		}
		if !errors.Is(err, unix.ECONNREFUSED) {
			break
		}
	}
	closeAll(fd)
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return nil, name{}, errRefused
	case errors.Is(err, unix.EAGAIN):
		return nil, name{}, refusedBacklog.err()
	}
	return nil, name{}, systemError("connect", err)
}
