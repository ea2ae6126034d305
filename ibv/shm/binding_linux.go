package shm

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
)

// maxExactListeners bounds the listeners of one family that share a port.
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

func (n name) families() []string {
	switch {
	case n.addr.Is4():
		return []string{"claim4/"}
	case n.addr.Is6():
		return []string{"claim6/"}
	}
	return []string{"claim4/", "claim6/"}
}

// A binding holds a name, and the claims that keep wildcard and exact listeners
// off each other's port. Abstract names cannot be listed, so an exact listener
// holds one of a fixed set of claims, all of which a wildcard looks for. Each
// side claims before it looks: of two that race, at least one sees the other.
type binding struct {
	socket *socket
	claims []int
}

func bind(n name) (*binding, error) {
	b := &binding{}
	fd, err := b.take(n)
	passCred := peerCredUnreliable(fd)
	if err == nil {
		err = systemError("listen", unix.Listen(fd, maxLinks))
	}
	if err != nil {
		closeAll(fd)
	} else {
		b.socket, err = newSocket(fd, passCred)
	}
	if err != nil {
		closeAll(b.claims...)
		return nil, err
	}
	return b, nil
}

// checkUnbound fails with EADDRINUSE if a listener has the port of a source.
func checkUnbound(source netip.AddrPort) error {
	var b binding
	fd, err := b.take(name{source.Addr(), source.Port()})
	closeAll(append(b.claims, fd)...)
	return err
}

// take returns a socket with the name. The caller closes it and the claims, even
// after an error.
func (b *binding) take(n name) (int, error) {
	fd, err := openSocket(unix.SOCK_SEQPACKET)
	if err == nil {
		err = systemError("bind", unix.Bind(fd, n.sockaddr()))
	}
	for _, family := range n.families() {
		if err == nil {
			err = b.claim(n, family)
		}
	}
	return fd, err
}

func (b *binding) claim(n name, family string) error {
	own, rivals := make([]string, maxExactListeners), []string{family + "any"}
	for i := range own {
		own[i] = family + strconv.Itoa(i)
	}
	if n.wildcard() {
		own, rivals = rivals, own
	}
	fd, err := openSocket(unix.SOCK_DGRAM)
	if err != nil {
		return err
	}
	b.claims = append(b.claims, fd)
	for _, leaf := range own {
		if err = unix.Bind(fd, n.under(leaf)); !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	if errors.Is(err, unix.EADDRINUSE) && !n.wildcard() {
		return fmt.Errorf("shm: the port has its limit of %d listeners: %w", maxExactListeners, err)
	}
	if err != nil {
		return systemError("bind", err)
	}
	for _, leaf := range rivals {
		// EPERM comes from a rival that is connected, having just seen a clash.
		if err := unix.Connect(fd, n.under(leaf)); err == nil || errors.Is(err, unix.EPERM) {
			return systemError("bind", unix.EADDRINUSE)
		} else if !errors.Is(err, unix.ECONNREFUSED) {
			return systemError("connect", err)
		}
	}
	// Nobody may queue datagrams on a claim.
	_ = unix.Shutdown(fd, unix.SHUT_RD)
	return nil
}

func (b *binding) close() {
	b.socket.close()
	closeAll(b.claims...)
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
