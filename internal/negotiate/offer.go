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
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/routes"
	"github.com/rsock-go/rnet/rsock"
)

var errRemote = errors.New("the destination is another host")

// An offer is the dialer's side of a negotiation with one address.
type offer struct {
	*dialer
	addr *net.TCPAddr
	dst  netip.AddrPort
	// netns identifies the network namespace of the TCP socket.
	netns uint64
	// made says that an earlier socket of this dial has had its turn to announce.
	made bool
	tcp  *net.TCPConn
	// tcpErr broke tcp. The kernel reports it once, so the dial must pass it on.
	tcpErr error
	// protected says that the offer is on RDMA, and tcp under IPsec.
	protected bool
	why       Fallback
	// tried is what this dial has learned, for the failure memory.
	tried []cause
	// inquired says that the offer went to a host in doubt.
	inquired bool
	// connected is set by a dial that has passed over a silent host.
	connected func(*net.TCPConn)

	// These are set while an announcement stands.
	stream    *rsock.Conn
	kind      Kind
	announced announcement
	port      *reservedPort // nil if the caller chose the source port
}

// offer announces a connection to addr on the best transport that takes the
// announcement, and connects by TCP.
func (d *dialer) offer(ctx context.Context, addr *net.TCPAddr) (attempt, error) {
	o := &offer{dialer: d, addr: addr, dst: d.target(addr)}
	err := o.connect(ctx)
	if o.connected != nil {
		o.connected(o.tcp)
	}
	if err != nil {
		o.abandon()
		if errors.Is(err, syscall.ECONNREFUSED) {
			// The host is up. Its server is gone, and the next deserves a fresh try.
			o.remember()
			for _, kind := range fastKinds {
				d.host.failures.forget(o.destination(kind))
			}
		}
		return nil, err
	}
	if o.stream != nil && o.kind == RDMA {
		table, _ := routes.Open()
		defer table.Close()
		o.protected = d.host.underIPsec(table, o.tcp)
	}
	return o, nil
}

// connect makes the TCP connection. The announcement goes out between the
// program's Control and the SYN, so that Control has the first word.
func (o *offer) connect(ctx context.Context) (err error) {
	var local *net.TCPAddr
	if o.local != nil {
		local = new(*o.local)
	}
	o.tcp, err = o.dialKernel(ctx, o.addr, local, func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		var pinned, err error
		if o.Net.Control != nil || o.Net.ControlContext != nil {
			pinned, err = watchControl(raw, func() error { return o.runControl(ctx, network, address, raw) })
		}
		if err == nil {
			err = o.prepare(ctx, raw, local, pinned)
		}
		return err
	})
	if call, ok := errors.AsType[*os.SyscallError](err); ok && o.port != nil && call.Syscall == "bind" && errors.Is(call, syscall.EADDRINUSE) {
		o.withdraw(causeOf(o.kind, call))
		return o.connect(ctx)
	}
	return err
}

// prepare announces a socket that package net is about to bind to local, if
// that is not nil, and to connect.
func (o *offer) prepare(ctx context.Context, raw syscall.RawConn, local *net.TCPAddr, pinned error) error {
	if err := o.checkLocal(); err != nil {
		return err
	}
	if !o.made {
		o.made = true
		excluded := o.excluded.onlyTCP(pinned)
		for _, kind := range fastKinds {
			if excluded[kind] != nil {
				o.why.add(cause{kind: kind, reason: ReasonRestricted, err: excluded[kind]})
			} else if o.announce(ctx, raw, kind); o.stream != nil {
				break
			}
		}
	} else if o.stream != nil {
		o.withdraw(causeOf(o.kind, errors.New("the announced port could not connect")))
	}
	switch {
	case contextError(ctx) != nil:
		return contextError(ctx)
	case o.stream == nil && o.excluded[TCP] != nil:
		return o.why.forbidden(o.excluded[TCP])
	case o.port == nil:
		// A bound port in TIME_WAIT serves no other destination, and they would run out.
		return nil
	case local != nil:
		local.Port = int(o.port.number)
		return sharePort(raw)
	}
	return o.port.lendTo(raw)
}

// announce sets o.stream, or adds to o.why.
func (o *offer) announce(ctx context.Context, raw syscall.RawConn, kind Kind) {
	stack, err := o.host.Stack(kind)
	if err != nil {
		o.why.add(causeOf(kind, err))
		return
	}
	if o.netns == 0 {
		o.netns = namespaceOf(raw)
	}
	dst := o.destination(kind)
	if c, ok := o.recall(ctx, dst); ok {
		o.why.add(c)
		return
	}
	source, err := o.claimSource(kind)
	if err != nil {
		c := causeOf(kind, err)
		if errors.Is(err, errRemote) {
			c.reason = ReasonRemote
		}
		o.why.add(c)
		return
	}

	o.kind, o.announced = kind, announcement{flow: flowOf(source, o.dst)}
	_, _ = rand.Read(o.announced.marker[:]) // never fails
	cfg := rsock.DialConfig{Config: o.Stream, Tag: o.announced.encode()}
	cfg.PreambleSent, cfg.PreambleReceived = dialerPreamble, listenerPreamble
	if dst.addr == o.dst {
		// The listener believes only the host that the TCP connection comes from.
		cfg.Source = netip.AddrPortFrom(source.Addr(), 0)
	}
	var waited time.Duration
	if kind == RDMA {
		waited, err = o.dialFabric(ctx, stack, dst, cfg)
	} else {
		step := o.step(ctx)
		defer step.cancel()
		o.stream, err = stack.Dial(step, dst.addr, cfg)
		waited = step.spent(err)
	}
	if err != nil {
		o.withdraw(o.explain(dst, err, waited))
	}
}

// dialFabric times the peer's answer apart from this end's set-up, which is
// slow on the first use of a device.
func (o *offer) dialFabric(ctx context.Context, stack *rsock.Stack, dst destination, cfg rsock.DialConfig) (waited time.Duration, err error) {
	setup := o.step(ctx)
	defer setup.cancel()
	connect, err := stack.PrepareDial(setup, dst.addr, cfg)
	if errors.Is(err, syscall.EHOSTUNREACH) {
		return setup.length, err // there is a route, and no neighbour on it has answered
	} else if err != nil {
		return setup.spent(err), err
	}
	request := o.step(ctx)
	defer request.cancel()
	if o.inquired = o.doubts(dst.host()); o.inquired {
		o.stream, err = o.inquire(request, dst.host(), connect)
		return min(request.spent(err), firstAnswerWait), err
	}
	o.stream, err = connect(request)
	o.host.hear(dst.host(), err)
	return request.spent(err), err
}

// claimSource returns the address that the TCP connection will come from.
func (o *offer) claimSource(kind Kind) (netip.AddrPort, error) {
	if kind == SHM && !isLocal(o.dst) {
		return netip.AddrPort{}, errRemote
	}
	ip, err := routes.Source(o.dst)
	chosen := addrPortOf(o.local)
	if !isWildcard(o.local) {
		ip = chosen.Addr()
	} else if err != nil {
		return netip.AddrPort{}, fmt.Errorf("%w: %w", ibv.ErrNoRoute, err)
	}
	if chosen.Port() != 0 {
		return netip.AddrPortFrom(ip, chosen.Port()), nil
	}
	if o.port, err = reservePort(o.dst.Addr().Is4()); err != nil {
		return netip.AddrPort{}, err
	}
	if o.port.number == o.dst.Port() {
		// From its destination's port, a socket can connect to itself.
		defer o.port.release()
		if o.port, err = reservePort(o.dst.Addr().Is4()); err != nil {
			return netip.AddrPort{}, err
		}
	}
	return netip.AddrPortFrom(ip, o.port.number), nil
}

// explain turns a failed announcement into words that a user can act on.
func (o *offer) explain(dst destination, err error, waited time.Duration) cause {
	c := causeOf(dst.kind, err)
	if c.waited = waited; waited > 0 {
		c.reason = ReasonUnanswered
	}
	switch {
	case dst.kind == RDMA && c.reason == ReasonNoRoute:
		c.err = fmt.Errorf("no adapter routes to %v (see PreferSubnet and FabricAddr): %w", dst.addr.Addr(), err)
	case errors.Is(err, wire.RefusedOfferSource) && dst.addr != o.dst:
		c.err = fmt.Errorf("no listener at %v took the offer (it needs FabricAddr too): %w", dst.addr, err)
	case c.reason == ReasonRefused:
		c.err = fmt.Errorf("no listener at %v took the offer: %w", dst.addr, err)
	case c.reason == ReasonUnanswered:
		c.err = fmt.Errorf("no answer from %v: %w", dst.addr, err)
	}
	return c
}

// withdraw gives up the announcement.
func (o *offer) withdraw(c cause) {
	o.why.add(c)
	o.tried = append(o.tried, c)
	o.dropAnnouncement()
}

func (o *offer) dropAnnouncement() {
	if o.stream != nil {
		reset(o.stream)
	}
	o.port.release()
	o.stream, o.port = nil, nil
}

func (o *offer) abandon() {
	o.dropAnnouncement()
	if o.tcp != nil {
		reset(o.tcp)
	}
}
