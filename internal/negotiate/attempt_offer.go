package negotiate

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/routes"
)

var errRemote = errors.New("the destination is another host")

// chooseMark offers each transport in turn. If none is taken, the connection is
// still marked where rnet is known to listen, or may have only just begun to.
func (a *attempt) chooseMark(ctx context.Context, raw syscall.RawConn, excluded exclusions) {
	for _, transport := range fastTransports {
		if excluded[transport] != nil {
			a.why.add(cause{transport: transport, reason: ReasonRestricted, err: excluded[transport]})
			continue
		}
		if a.considered = true; a.hurried && excluded[TCP] == nil {
			a.why.add(cause{transport: transport, reason: ReasonBrief, err: errBrief})
			continue
		}
		if transport == SHM && a.usesFolder() {
			if a.knock(raw) {
				return
			}
			continue
		}
		if a.makeOffer(ctx, raw, transport); transport == RDMA && !a.greeted && !a.plain {
			a.insistOnOffer(ctx, raw)
		}
		if a.awaitHolder(ctx, raw, transport); a.stream != nil {
			a.mark = mark{transport: transport}
			return
		}
		if a.markShared(transport) {
			return
		}
		switch c := a.why.causes[len(a.why.causes)-1]; {
		case a.mark != (mark{}):
		case c.willPass(a.greeted):
			a.mark = mark{transport: transport}
		case c.foundNobody() && !a.plain:
			a.mark = mark{transport, late}
		}
	}
}

// willPass reports whether a listener is there, with which a path can be had later.
func (c cause) willPass(greeted bool) bool {
	if errors.Is(c.err, ibv.ErrUnawaited) {
		return false
	}
	if errors.Is(c.err, wire.RefusedResources) || c.reason == ReasonFaulty || c.lackedLink() {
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
		return !c.foundShared()
	}
	a.why.causes = slices.DeleteFunc(a.why.causes, func(c cause) bool { return c.transport == transport })
	return true
}

// offer sets a.stream, or adds to a.why.
func (a *attempt) offer(ctx context.Context, transport Transport, source netip.AddrPort) {
	dst := a.destination(transport)
	cfg := stack.DialConfig{Config: a.Stream, Tag: offer{flowOf(source, a.dst), a.excluded[TCP] != nil}.encode(), Preamble: dialerPreamble}
	if dst.addr == a.dst {
		// The listener believes only the host that the TCP connection comes from.
		cfg.Source = netip.AddrPortFrom(source.Addr(), 0)
	}
	var waited time.Duration
	fast, err := a.host.stack(transport)
	switch {
	case err != nil:
	case transport == RDMA:
		cfg.MakeRoom = a.makeRoom
		if waited, err = a.dialFabric(ctx, fast, dst, cfg); err == nil && a.excluded[TCP] == nil {
			err = a.host.pairs.recentFault(pairOf(a.stream), time.Now())
		}
	default:
		wait := a.startWait(ctx)
		defer wait.cancel()
		if a.excluded[TCP] == nil {
			cfg.Optional = a.host.optional(false)
		}
		if a.stream, err = fast.Dial(wait, dst.addr, cfg); err == nil {
			a.stream.SetExpendable(cfg.Optional != nil)
		}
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
	return a.tcpSource()
}

func (a *attempt) tcpSource() (netip.Addr, error) {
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
