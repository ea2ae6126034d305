package negotiate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/routes"
)

var errRemote = errors.New("the destination is another host")

// An attempt is the dialer's side of a negotiation with one address.
type attempt struct {
	*dialer
	addr *net.TCPAddr
	dst  netip.AddrPort
	// netns identifies the network namespace of the TCP socket.
	netns uint64
	// hadTurn says that an earlier socket of this dial has had its turn to offer, and
	// considered that some transport was allowed.
	hadTurn, considered bool
	tcp                 *net.TCPConn
	// tcpErr broke tcp. The kernel reports it once, so the dial must pass it on.
	tcpErr error
	why    Fallback
	// tried is what this dial has learned, for the failure memory.
	tried []cause
	// probed says that the offer went to a host that may lack RDMA.
	probed bool
	// connected is set by a dial that has skipped RDMA for a host that has not answered.
	connected func(*net.TCPConn)

	mark mark
	// stream is set while an offer stands.
	stream *stream.Stream
}

// startAttempt makes an offer to addr on the best transport that takes it, and
// connects by TCP.
func (d *dialer) startAttempt(ctx context.Context, addr *net.TCPAddr) (*attempt, error) {
	a := &attempt{dialer: d, addr: addr, dst: d.target(addr)}
	err := a.connect(ctx)
	if a.connected != nil {
		a.connected(a.tcp)
	}
	if err == nil {
		return a, nil
	}
	a.abandon()
	if errors.Is(err, syscall.ECONNREFUSED) {
		// The host is up. Its server is gone, and the next deserves a fresh try.
		a.remember()
		d.host.habits.forget(a.dst)
		for _, transport := range fastTransports {
			d.host.failures.forget(a.destination(transport))
		}
	}
	return nil, err
}

// connect has package net dial a.addr and nothing else. The offer goes out between
// the program's Control and the SYN, so that Control has the first word.
func (a *attempt) connect(ctx context.Context) error {
	kernel := net.Dialer{KeepAlive: a.Net.KeepAlive, KeepAliveConfig: a.Net.KeepAliveConfig, FallbackDelay: -1}
	if a.local != nil {
		kernel.LocalAddr = a.local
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
		return a.prepare(ctx, raw, needsTCP)
	}
	conn, err := kernel.DialContext(ctx, a.network.tcp(), literal(a.addr))
	a.tcp, _ = conn.(*net.TCPConn)
	return bare(err)
}

// prepare makes the offer for a socket that package net is about to connect, and
// marks it. Net makes another if the first has connected to itself.
func (a *attempt) prepare(ctx context.Context, raw syscall.RawConn, needsTCP error) error {
	if err := a.checkLocal(); err != nil {
		return err
	}
	if !a.hadTurn {
		a.hadTurn = true
		a.chooseMark(ctx, raw, a.excluded.onlyTCP(needsTCP))
	}
	if a.mark != (mark{}) {
		if err := setMark(raw, a.dst.Addr().Is4(), a.mark); err != nil {
			a.withdraw(causeOf(a.mark.transport, err))
			a.mark = mark{}
		}
	}
	switch {
	case contextError(ctx) != nil:
		return contextError(ctx)
	case a.stream == nil && a.excluded[TCP] != nil:
		return a.why.forbidden(a.excluded[TCP])
	}
	return nil
}

// chooseMark offers each transport in turn. If none is taken, the connection is
// still marked where rnet is known to listen, or may have only just begun to.
func (a *attempt) chooseMark(ctx context.Context, raw syscall.RawConn, excluded exclusions) {
	greeted, plain, hurried := a.host.habits.recall(a.dst, time.Now())
	for _, transport := range fastTransports {
		if excluded[transport] != nil {
			a.why.add(cause{transport: transport, reason: ReasonRestricted, err: excluded[transport]})
			continue
		}
		if a.considered = true; hurried && excluded[TCP] == nil {
			a.why.add(cause{transport: transport, reason: ReasonBrief, err: errBrief})
			continue
		}
		if a.makeOffer(ctx, raw, transport); a.stream != nil {
			a.mark = mark{transport: transport}
			return
		}
		switch c := a.why.causes[len(a.why.causes)-1]; {
		case a.mark != (mark{}):
		case c.willPass(greeted):
			a.mark = mark{transport: transport}
		case c.foundNobody() && !plain:
			a.mark = mark{transport, true}
		}
	}
}

// willPass reports whether a listener is there, with which a path can be had later.
func (c cause) willPass(greeted bool) bool {
	if errors.Is(c.err, wire.RefusedResources) || c.reason == ReasonFaulty {
		return true
	}
	outage := c.transport == RDMA && (c.reason == ReasonUnanswered || c.reason == ReasonNoRoute || c.reason == ReasonFailed)
	return greeted && (c.reason == ReasonNoMemory || outage)
}

// foundNobody reports a refusal that no listener of ours has made.
func (c cause) foundNobody() bool {
	return c.reason == ReasonRefused && !c.remembered && !errors.As(c.err, new(wire.Refusal)) && !errors.As(c.err, new(*wire.VersionError))
}

// makeOffer sets a.stream, or adds to a.why.
func (a *attempt) makeOffer(ctx context.Context, raw syscall.RawConn, transport Transport) {
	_, err := a.host.stack(transport)
	if err == nil {
		err = checkMarkable(raw, a.dst.Addr().Is4())
	}
	if err != nil {
		a.why.add(causeOf(transport, err))
		return
	}
	if a.netns == 0 {
		a.netns = namespaceOf(raw)
	}
	if c, ok := a.recall(ctx, a.destination(transport)); ok {
		a.why.add(c)
		return
	}
	source, err := a.sourceAddr(transport)
	if err != nil {
		a.why.add(causeOf(transport, err))
		return
	}
	a.offer(ctx, transport, netip.AddrPortFrom(source, 0))
}

// offerLate looks again for the listener that has taken the TCP connection, and
// reports whether a greeting may come.
func (a *attempt) offerLate(ctx context.Context) bool {
	transport, earlier := a.mark.transport, len(a.why.causes)
	a.tried = slices.DeleteFunc(a.tried, func(c cause) bool { return c.transport == transport })
	if a.offer(ctx, transport, addrPortOf(a.tcp.LocalAddr())); a.stream == nil {
		// The second answer takes the place of the first.
		c := a.why.causes[earlier]
		a.why.causes = a.why.causes[:earlier]
		a.why.causes[slices.IndexFunc(a.why.causes, func(first cause) bool { return first.transport == transport })] = c
		if c.foundNobody() {
			a.host.habits.update(a.dst, func(k *habit) { k.greeted, k.plain = false, true })
			return false
		}
		return true
	}
	a.why.causes = slices.DeleteFunc(a.why.causes, func(c cause) bool { return c.transport == transport })
	return true
}

// offer sets a.stream, or adds to a.why.
func (a *attempt) offer(ctx context.Context, transport Transport, source netip.AddrPort) {
	dst := a.destination(transport)
	cfg := stack.DialConfig{Config: a.Stream, Tag: offer(flowOf(source, a.dst)).encode(), Preamble: dialerPreamble}
	if dst.addr == a.dst {
		// The listener believes only the host that the TCP connection comes from.
		cfg.Source = netip.AddrPortFrom(source.Addr(), 0)
	}
	var waited time.Duration
	fast, err := a.host.stack(transport)
	switch {
	case err != nil:
	case transport == RDMA:
		cfg.MakeRoom = a.host.anchored.MakeRoom
		if waited, err = a.dialFabric(ctx, fast, dst, cfg); err == nil && a.excluded[TCP] == nil {
			err = a.host.pairs.recentFault(pairOf(a.stream), time.Now())
		}
	default:
		wait := a.startWait(ctx)
		defer wait.cancel()
		a.stream, err = fast.Dial(wait, dst.addr, cfg)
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
	a.stream, err = connect(request)
	a.host.noteAnswer(dst.host(), err)
	return request.waitedInVain(err), err
}

// sourceAddr returns the address that the TCP connection will come from.
func (a *attempt) sourceAddr(transport Transport) (netip.Addr, error) {
	if transport == SHM && !isLocal(a.dst) {
		return netip.Addr{}, errRemote
	}
	if !isWildcard(a.local) {
		return addrPortOf(a.local).Addr(), nil
	}
	ip, err := routes.Source(a.dst)
	if err != nil {
		return ip, fmt.Errorf("%w: %w", ibv.ErrNoRoute, err)
	}
	return ip, nil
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
		a.stream.Reset()
		a.stream = nil
	}
}

func (a *attempt) abandon() {
	a.dropOffer()
	if a.tcp != nil {
		reset(a.tcp)
	}
}
