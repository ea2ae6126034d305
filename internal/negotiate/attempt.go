package negotiate

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/routes"
	"github.com/rsock-go/rnet/rsock"
)

var errRemote = errors.New("the destination is another host")

// An attempt is the dialer's side of a negotiation with one address.
type attempt struct {
	*dialer
	addr *net.TCPAddr
	dst  netip.AddrPort
	// netns identifies the network namespace of the TCP socket.
	netns uint64
	// hadTurn says that an earlier socket of this dial has had its turn to offer.
	hadTurn bool
	tcp     *net.TCPConn
	// tcpErr broke tcp. The kernel reports it once, so the dial must pass it on.
	tcpErr error
	// protected says that the offer is on RDMA, and tcp under IPsec.
	protected bool
	why       Fallback
	// tried is what this dial has learned, for the failure memory.
	tried []cause
	// probed says that the offer went to a host that may lack RDMA.
	probed bool
	// connected is set by a dial that has skipped RDMA for a host that has not answered.
	connected func(*net.TCPConn)

	// These are set while an offer stands.
	stream    *rsock.Conn
	transport Transport
	offered   offer
	port      *reservedPort // nil if the caller chose the source port
}

// startAttempt makes an offer to addr on the best transport that takes it, and
// connects by TCP.
func (d *dialer) startAttempt(ctx context.Context, addr *net.TCPAddr) (*attempt, error) {
	a := &attempt{dialer: d, addr: addr, dst: d.target(addr)}
	err := a.connect(ctx)
	if a.connected != nil {
		a.connected(a.tcp)
	}
	if err != nil {
		a.abandon()
		if errors.Is(err, syscall.ECONNREFUSED) {
			// The host is up. Its server is gone, and the next deserves a fresh try.
			a.remember()
			for _, transport := range fastTransports {
				d.host.failures.forget(a.destination(transport))
			}
		}
		return nil, err
	}
	if a.stream != nil && a.transport == RDMA {
		table, _ := routes.Open()
		defer table.Close()
		a.protected = d.host.underIPsec(table, a.tcp)
	}
	return a, nil
}

// connect has package net dial a.addr and nothing else. The offer goes out between
// the program's Control and the SYN, so that Control has the first word.
func (a *attempt) connect(ctx context.Context) error {
	kernel := net.Dialer{KeepAlive: a.Net.KeepAlive, KeepAliveConfig: a.Net.KeepAliveConfig, FallbackDelay: -1}
	var local *net.TCPAddr
	if a.local != nil {
		local = new(*a.local)
		kernel.LocalAddr = local
	}
	kernel.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		if a.addr.IP.Equal(net.IPv6unspecified) && address != a.addr.String() {
			return errors.ErrUnsupported // net follows :: with 0.0.0.0, which has a turn of its own
		}
		var needsTCP, err error
		if a.Net.ControlContext != nil {
			needsTCP, err = watchControl(raw, func() error { return a.Net.ControlContext(ctx, network, address, raw) })
		} else if a.Net.Control != nil {
			needsTCP, err = watchControl(raw, func() error { return a.Net.Control(network, address, raw) })
		}
		if err != nil {
			return err
		}
		return a.prepare(ctx, raw, local, needsTCP)
	}
	conn, err := kernel.DialContext(ctx, a.network.tcp(), literal(a.addr))
	a.tcp, _ = conn.(*net.TCPConn)
	if call, ok := errors.AsType[*os.SyscallError](err); ok && a.port != nil && call.Syscall == "bind" && errors.Is(call, syscall.EADDRINUSE) {
		a.withdraw(causeOf(a.transport, call))
		return a.connect(ctx)
	}
	return bare(err)
}

// prepare makes the offer for a socket that package net is about to bind to
// local, if that is not nil, and to connect.
func (a *attempt) prepare(ctx context.Context, raw syscall.RawConn, local *net.TCPAddr, needsTCP error) error {
	if err := a.checkLocal(); err != nil {
		return err
	}
	if !a.hadTurn {
		a.hadTurn = true
		excluded := a.excluded.onlyTCP(needsTCP)
		for _, transport := range fastTransports {
			if excluded[transport] != nil {
				a.why.add(cause{transport: transport, reason: ReasonRestricted, err: excluded[transport]})
			} else if a.makeOffer(ctx, raw, transport); a.stream != nil {
				break
			}
		}
	} else if a.stream != nil {
		a.withdraw(causeOf(a.transport, errors.New("the offered port could not connect")))
	}
	switch {
	case contextError(ctx) != nil:
		return contextError(ctx)
	case a.stream == nil && a.excluded[TCP] != nil:
		return a.why.forbidden(a.excluded[TCP])
	case a.port == nil:
		// A bound port in TIME_WAIT serves no other destination, and they would run out.
		return nil
	case local != nil:
		local.Port = int(a.port.number)
		return sharePort(raw)
	}
	return a.port.lendTo(raw)
}

// makeOffer sets a.stream, or adds to a.why.
func (a *attempt) makeOffer(ctx context.Context, raw syscall.RawConn, transport Transport) {
	fast, err := a.host.stack(transport)
	if err != nil {
		a.why.add(causeOf(transport, err))
		return
	}
	if a.netns == 0 {
		a.netns = namespaceOf(raw)
	}
	dst := a.destination(transport)
	if c, ok := a.recall(ctx, dst); ok {
		a.why.add(c)
		return
	}
	source, err := a.claimSource(transport)
	if err != nil {
		a.why.add(causeOf(transport, err))
		return
	}

	a.transport, a.offered = transport, offer{flow: flowOf(source, a.dst)}
	_, _ = rand.Read(a.offered.marker[:]) // never fails
	cfg := stack.DialConfig{Config: a.Stream, Tag: a.offered.encode(), Preamble: dialerPreamble}
	if dst.addr == a.dst {
		// The listener believes only the host that the TCP connection comes from.
		cfg.Source = netip.AddrPortFrom(source.Addr(), 0)
	}
	var waited time.Duration
	if transport == RDMA {
		waited, err = a.dialFabric(ctx, fast, dst, cfg)
	} else {
		wait := a.startWait(ctx)
		defer wait.cancel()
		a.stream, err = asConn(fast.Dial(wait, dst.addr, cfg))
		waited = wait.waitedInVain(err)
	}
	if err != nil {
		a.withdraw(a.explain(dst, err, waited))
	}
}

// dialFabric times the peer's answer apart from this end's set-up, which is
// slow on the first use of a device.
func (a *attempt) dialFabric(ctx context.Context, fast *stack.Stack, dst destination, cfg stack.DialConfig) (waited time.Duration, err error) {
	setup := a.startWait(ctx)
	defer setup.cancel()
	connect, err := fast.PrepareDial(setup, dst.addr, cfg)
	if errors.Is(err, syscall.EHOSTUNREACH) {
		return setup.length, err // there is a route, and no neighbour on it has answered
	} else if err != nil {
		return setup.waitedInVain(err), err
	}
	request := a.startWait(ctx)
	defer request.cancel()
	if a.probed = a.mayLackRDMA(dst.host()); a.probed {
		a.stream, err = a.probeHost(request, dst.host(), connect)
		return min(request.waitedInVain(err), firstAnswerWait), err
	}
	a.stream, err = asConn(connect(request))
	a.host.noteAnswer(dst.host(), err)
	return request.waitedInVain(err), err
}

// claimSource returns the address that the TCP connection will come from.
func (a *attempt) claimSource(transport Transport) (netip.AddrPort, error) {
	if transport == SHM && !isLocal(a.dst) {
		return netip.AddrPort{}, errRemote
	}
	ip, err := routes.Source(a.dst)
	chosen := addrPortOf(a.local)
	if !isWildcard(a.local) {
		ip = chosen.Addr()
	} else if err != nil {
		return netip.AddrPort{}, fmt.Errorf("%w: %w", ibv.ErrNoRoute, err)
	}
	if chosen.Port() != 0 {
		return netip.AddrPortFrom(ip, chosen.Port()), nil
	}
	a.port, err = reservePort(a.dst.Addr().Is4())
	if err == nil && a.port.number == a.dst.Port() {
		// From its destination's port, a socket can connect to itself.
		defer a.port.release()
		a.port, err = reservePort(a.dst.Addr().Is4())
	}
	if err != nil {
		return netip.AddrPort{}, err
	}
	return netip.AddrPortFrom(ip, a.port.number), nil
}

// explain turns a failed offer into words that a user can act on.
func (a *attempt) explain(dst destination, err error, waited time.Duration) cause {
	c := causeOf(dst.transport, err)
	if c.waited = waited; waited > 0 {
		c.reason = ReasonUnanswered
	}
	switch {
	case dst.transport == RDMA && c.reason == ReasonNoRoute:
		c.err = fmt.Errorf("no adapter routes to %v (see PreferSubnet and FabricAddr): %w", dst.addr.Addr(), err)
	case errors.Is(err, wire.RefusedOfferSource) && dst.addr != a.dst:
		c.err = fmt.Errorf("no listener at %v took the offer (it needs FabricAddr too): %w", dst.addr, err)
	case c.reason == ReasonRefused:
		c.err = fmt.Errorf("no listener at %v took the offer: %w", dst.addr, err)
	case c.reason == ReasonUnanswered:
		c.err = fmt.Errorf("no answer from %v: %w", dst.addr, err)
	}
	return c
}

// withdraw gives up the offer.
func (a *attempt) withdraw(c cause) {
	a.why.add(c)
	a.tried = append(a.tried, c)
	a.dropOffer()
}

func (a *attempt) dropOffer() {
	if a.stream != nil {
		reset(a.stream)
	}
	a.port.release()
	a.stream, a.port = nil, nil
}

func (a *attempt) abandon() {
	a.dropOffer()
	if a.tcp != nil {
		reset(a.tcp)
	}
}
