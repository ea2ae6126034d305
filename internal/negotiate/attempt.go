package negotiate

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/negotiate/folder"
)

const errMultipath = restriction("the socket uses Multipath TCP")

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
	// heldPaths is how many the host had when the dial began to insist on its offer, or zero.
	heldPaths int
	// connected is set by a dial that has skipped RDMA for a host that has not answered.
	connected func(*net.TCPConn)

	// These are the destination's habit, as the dial began.
	greeted, plain, hurried bool

	mark mark
	// shared is set if several processes may accept at the destination.
	shared *sharedPort
	// redials counts the attempts before this one that a shared port has reset.
	redials int
	// dropped says that the process that greeted a bare dial has then turned it away.
	dropped bool
	// knocks are those at the shared folder's signs, which asked has. knocksTaken says that their end is seen to.
	knocks      *folder.Knocks
	asked       disownment
	knocksTaken bool
	// stream is set while an offer stands.
	stream *stream.Stream
}

// startAttempt makes an offer to addr on the best transport that takes it, and
// connects by TCP.
func (d *dialer) startAttempt(ctx context.Context, addr *net.TCPAddr) (*attempt, error) {
	return d.startAfter(ctx, addr, 0)
}

func (d *dialer) startAfter(ctx context.Context, addr *net.TCPAddr, redials int) (*attempt, error) {
	a := &attempt{dialer: d, addr: addr, dst: d.target(addr), redials: redials}
	a.why.causes = make([]cause, 0, len(fastTransports))
	err := a.connect(ctx)
	if a.connected != nil {
		a.connected(a.tcp)
	}
	if err == nil {
		return a, nil
	}
	if a.abandon(); a.mayRedial(err) {
		return d.startAfter(ctx, addr, redials+1)
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		// The host is up. Its server is gone, and the next deserves a fresh try.
		// A refusal is not recorded even for a moment, in which another dial could recall it.
		a.tried = slices.DeleteFunc(a.tried, func(c cause) bool { return !c.slow() })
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
	kernel.SetMultipathTCP(a.Net.MultipathTCP())
	if a.local != nil {
		kernel.LocalAddr = a.local
	}
	a.greeted, a.plain, a.hurried = a.host.habits.recall(a.dst, time.Now())
	if a.needsSocket() {
		kernel.ControlContext = a.control
	} else {
		a.chooseMark(ctx, nil, a.excluded)
	}
	conn, err := withDescriptor(ctx, a.host, func() (net.Conn, error) {
		return a.DialConfig.connect(ctx, &kernel, a.network.tcp(), literal(a.addr))
	})
	if a.tcp, _ = conn.(*net.TCPConn); a.tcp != nil {
		a.host.noteSocket(a.tcp)
	}
	return bare(err)
}

// needsSocket is false for a dial that will make no offer, and has nothing to check.
func (a *attempt) needsSocket() bool {
	return !a.hurried || a.excluded[TCP] != nil || a.Net.Control != nil || a.Net.ControlContext != nil || a.local != nil || isWildcard(a.addr)
}

func (a *attempt) control(ctx context.Context, network, address string, raw syscall.RawConn) error {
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

// prepare makes the offer for a socket that package net is about to connect, and
// marks it. Net makes another if the first has connected to itself.
func (a *attempt) prepare(ctx context.Context, raw syscall.RawConn, needsTCP error) error {
	if err := a.checkLocal(); err != nil {
		return err
	}
	if needsTCP == nil && a.Net.MultipathTCP() && isMultipath(raw) {
		needsTCP = errMultipath
	}
	if !a.hadTurn {
		a.hadTurn = true
		a.chooseMark(ctx, raw, a.excluded.onlyTCP(needsTCP))
	}
	if a.mark != (mark{}) {
		if err := setMark(raw, a.dst.Addr().Is4(), a.mark); err != nil {
			a.withdraw(causeOf(a.mark.transport, err))
			a.dropKnocks()
			a.mark = mark{}
		}
	}
	switch {
	case contextError(ctx) != nil:
		return contextError(ctx)
	case a.stream == nil && a.shared == nil && a.excluded[TCP] != nil:
		return a.why.forbidden(a.excluded[TCP])
	}
	return nil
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
	a.dropKnocks()
	a.dropOffer()
	if a.tcp != nil {
		reset(a.tcp)
	}
}
