package negotiate

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

const (
	// offerLifetime bounds everything from the offer to the listener's proof.
	offerLifetime = 10 * time.Second
	// lateWindow is for how long after its start a listener takes late offers. They
	// come from dials that found nobody, and whose TCP connection then found it.
	lateWindow = 5 * time.Second
	// lateGrace bounds how long such a connection waits for its offer.
	lateGrace = time.Second
	// waitPoll is how often a connection that is kept from Accept is looked at.
	waitPoll = 20 * time.Millisecond
)

// A client is a host that dials over one transport.
type client struct {
	transport Transport
	addr      netip.Addr
	// inFolder says that it is in another network namespace, and has knocked.
	inFolder bool
}

// offers is a listener's account of the offers that are open. An offer names no
// connection, unless it is late. It only says that one is coming.
type offers struct {
	// clients have made an offer. A mark from anywhere else is an accident. The time is that
	// of the last bare offer, since a mark from another host cannot say that a dial is bare.
	clients map[client]time.Time
	lines   lines
	// negotiating counts the offers, and the joins that they have become.
	negotiating int

	// late are the late offers, and parked the connections that wait for one, or for a knock.
	late   map[flow]Transport
	parked map[flow]*parkedConn

	// taking ends with the listener, once its port is shared, or if its kernel turns out to show no marks.
	taking     context.Context
	stopTaking context.CancelFunc
}

type parkedConn struct {
	tcp *net.TCPConn
	// transport is that of the offer, or TCP for a knock.
	transport Transport
}

func newOffers(ctx context.Context) (o offers) {
	o.lines.of, o.late, o.parked = map[client][]place{}, map[flow]Transport{}, map[flow]*parkedConn{}
	o.taking, o.stopTaking = context.WithCancel(ctx)
	return o
}

// takeOffer counts an offer, or refuses it. It runs before the dialer gets an
// answer, so before its TCP connection comes unless it is late.
func (l *listener) takeOffer(transport Transport, req stack.Request) (abandoned func(), refusal error) {
	<-l.started
	o, err := decodeOffer(req.Tag)
	switch {
	case l.ctx.Err() != nil:
		return nil, net.ErrClosed
	case err != nil:
		return nil, err
	case !l.onHostOf(transport, req.Remote, o.source):
		return nil, wire.RefusedOfferSource
	case !l.cfg.admits(o.source):
		return nil, wire.RefusedFilter
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	c := client{transport: transport, addr: o.source.Addr()}
	switch {
	case l.shared.Load():
		l.noteClient(c, o.bare)
		return nil, l.sharedRefusal()
	case l.taking.Err() != nil:
		return nil, wire.RefusedMarks
	case l.queue.Len()+l.negotiating >= l.backlog, !o.bare && !o.late() && !l.mayTakeAhead():
		return nil, wire.RefusedBacklog
	case o.late() && !time.Now().Before(l.lateUntil[transport]):
		return nil, wire.RefusedJoin
	}
	l.noteClient(c, o.bare)
	l.negotiating++
	l.lines.addOffer(c, req.Remote.Port())
	l.queue.RecheckDemand()
	if p := l.parked[o.flow]; p != nil && p.transport == transport {
		delete(l.parked, o.flow)
		l.greet(p.tcp, c)
	} else if o.late() {
		l.late[o.flow] = transport
	}
	return func() {
		go func() { // the stream's lock is held
			l.mu.Lock()
			defer l.mu.Unlock()
			l.negotiating--
			l.endOffer(transport, o, req.Remote.Port())
		}()
	}, nil
}

func (o *offers) noteClient(c client, bare bool) {
	if _, known := o.clients[c]; !known {
		o.clients = withRoom(o.clients)
		o.clients[c] = time.Time{}
	}
	if bare {
		o.clients[c] = time.Now()
	}
}

// mayBeBare reports whether a connection from c that has no invitation may be a bare dial's.
func (l *listener) mayBeBare(c client) bool { return time.Since(l.clients[c]) < l.host.joinGrace }

// endOffer ends the offer whose stream comes from port.
func (l *listener) endOffer(transport Transport, o offer, port uint16) {
	delete(l.late, o.flow)
	for _, m := range l.lines.removeOffer(client{transport: transport, addr: o.source.Addr()}, port) {
		m.release(errNoOffer)
	}
}

// onHostOf reports whether the stream's peer is on the host that has the address source.
func (l *listener) onHostOf(transport Transport, peer, source netip.AddrPort) bool {
	if transport == SHM {
		// An shm peer names its own address, but is known to be on this host.
		local, known := l.routes.IsLocal(source.Addr(), 0)
		return local || !known && isLocal(source)
	}
	return sameHost(peer, source) || sameHost(peer, l.cfg.addrOn(transport, source))
}

// takeTCP greets a connection that is marked, and queues any other.
func (l *listener) takeTCP(tcp *net.TCPConn, source netip.AddrPort, ttl int) *member {
	m := markOf(ttl)
	c := client{transport: m.transport, addr: canonical(source).Addr()}
	if ttl <= 1 && l.lines.hasOffer(client{transport: SHM, addr: c.addr}) && l.host.hidesMarks() {
		l.stopTaking()
	}
	if m.transport == TCP {
		l.stayOnTCP(tcp, l.whyUnannounced())
		return nil
	}
	key, isLate, shared := flowOf(source, addrPortOf(tcp.LocalAddr())), m.kind == late, l.shared.Load()
	_, known := l.clients[c]
	switch known = known || !isLate && l.mayBeUnlinked(m.transport, source); {
	case !isLate && known && shared && m.transport == RDMA && !l.lines.hasOffer(c):
		return l.takeFromAfar(tcp, c)
	case isLate && l.late[key] == m.transport, !isLate && known:
		delete(l.late, key)
		return l.greet(tcp, c)
	case isLate && !shared && time.Now().Before(l.lateUntil[m.transport]) && l.parked[key] == nil && len(l.parked) < l.backlog:
		l.park(key, &parkedConn{tcp, m.transport})
	default:
		l.stayOnTCP(tcp, l.whyUnannounced())
	}
	return nil
}

func (l *listener) park(key flow, p *parkedConn) {
	l.parked[key] = p
	l.poll(l.host.lateGrace, func(expired bool) (done bool) {
		if l.parked[key] != p {
			return true
		}
		if done = expired || !isIdle(p.tcp); done {
			delete(l.parked, key)
			l.stayOnTCP(p.tcp, l.whyUnannounced())
			l.queue.RecheckDemand()
		}
		return done
	})
}

// poll calls look under the lock until it is done. A pause of the process, in
// which no peer could be heard, uses up only one step of the limit.
func (l *listener) poll(limit time.Duration, look func(expired bool) (done bool)) *time.Timer {
	var timer *time.Timer
	timer = time.AfterFunc(waitPoll, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if limit -= waitPoll; !look(limit <= 0) {
			timer.Reset(waitPoll)
		}
	})
	return timer
}

func (l *listener) acceptOffers(transport Transport, ln *stack.Listener) {
	for {
		s, err := ln.Accept()
		if err != nil {
			return
		}
		l.workers.Go(func() { l.serveOffer(transport, s) })
	}
}

// serveOffer waits for the dialer to say which connection the stream is for.
func (l *listener) serveOffer(transport Transport, s *stream.Stream) {
	ctx, cancel := context.WithCancel(l.taking)
	defer cancel()
	defer afterRunning(l.host.offerLifetime, cancel)()
	stop := interruptWhenDone(ctx, s)
	o, _ := decodeOffer(s.Tag()) // takeOffer has checked it
	s.SetExpendable(l.keepsTCP && !o.bare)
	r, err := readRequest(s, transport, 0)

	l.mu.Lock()
	m := l.claim(r, err)
	l.endOffer(transport, o, addrPortOf(s.Names().Remote).Port())
	l.mu.Unlock()

	if err == nil {
		err = r.check(s)
	}
	stop()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.negotiating--; m == nil {
		s.Reset()
	} else {
		m.admit(s, r, err)
	}
}
