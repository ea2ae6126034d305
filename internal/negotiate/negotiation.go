package negotiate

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

// These end a negotiation only before the proof, while the dialer can still
// only choose TCP.
const (
	// offerLifetime bounds everything from the offer to the proof.
	offerLifetime = 10 * time.Second
	// streamGrace bounds how long a TCP connection waits for its stream. That
	// comes first, unless its handshake has stalled.
	streamGrace = 2 * time.Second
)

var (
	errUndecided = errors.New("the client did not answer the proof")
	errNoStream  = errors.New("its stream never opened")
	errExpired   = errors.New("it expired")
	errReplaced  = errors.New("a newer one replaced it")
)

// A streamKey identifies the stream of an offer.
type streamKey struct {
	offer
	transport Transport
	from      netip.AddrPort
}

// A negotiation is the listener's side of one offer. Its channels are filled
// at most once, under the listener's lock, as it leaves the matching map.
type negotiation struct {
	streamKey
	stream chan *rsock.Conn
	tcp    chan *net.TCPConn
	// cancel ends the negotiation if no proof has been written.
	cancel context.CancelCauseFunc
}

// takeOffer starts a negotiation, or refuses the request. It runs before the
// dialer gets an answer, so always before the TCP connection comes.
func (l *listener) takeOffer(transport Transport, req stack.Request) (abandoned func(), refusal error) {
	o, err := decodeOffer(req.Tag)
	switch {
	case err != nil:
		return nil, err
	case !l.onHostOf(transport, req.Remote, o.flow.source):
		return nil, wire.RefusedOfferSource
	case !l.cfg.admits(o.flow.source):
		return nil, wire.RefusedFilter
	}
	key := streamKey{o, transport, canonical(req.Remote)}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.queue.Closed():
		return nil, net.ErrClosed
	case l.queue.Len()+l.negotiating >= l.backlog:
		return nil, wire.RefusedBacklog
	case l.awaitingStream[key] != nil:
		return nil, fmt.Errorf("offer made twice: %w", wire.RefusedHandshake)
	}
	if stale := l.awaitingTCP[o.flow]; stale != nil {
		stale.cancel(errReplaced)
	}
	ctx, cancel := context.WithCancelCause(l.ctx)
	n := &negotiation{key, make(chan *rsock.Conn, 1), make(chan *net.TCPConn, 1), cancel}
	l.awaitingTCP[o.flow], l.awaitingStream[key] = n, n
	l.negotiating++
	l.queue.RecheckDemand()
	l.workers.Go(func() {
		defer cancel(nil)
		defer afterRunning(l.host.offerLifetime, func() { cancel(errExpired) })()
		l.negotiate(ctx, n)
	})
	return func() { cancel(errNoStream) }, nil
}

// onHostOf reports whether the stream's peer is on the host that has the
// address source. Any other could have a proof written to a stranger.
func (l *listener) onHostOf(transport Transport, peer, source netip.AddrPort) bool {
	if transport == SHM {
		// An shm peer names its own address, but is known to be on this host.
		local, known := l.routes.IsLocal(source.Addr(), 0)
		return local || !known && isLocal(source)
	}
	return sameHost(peer, source) || sameHost(peer, l.cfg.addrOn(transport, source))
}

func (l *listener) acceptStreams(transport Transport, ln *rsock.Listener) {
	for {
		stream, err := ln.AcceptConn()
		if err != nil {
			return
		}
		o, _ := decodeOffer(engineOf(stream).Tag()) // takeOffer has checked it
		key := streamKey{o, transport, canonical(addrPortOf(stream.RemoteAddr()))}
		l.mu.Lock()
		n := l.awaitingStream[key]
		if n != nil {
			delete(l.awaitingStream, key)
			n.stream <- stream
		}
		l.mu.Unlock()
		if n == nil {
			reset(stream)
		}
	}
}

// match hands tcp to the negotiation that offered it, if there is one.
func (l *listener) match(tcp *net.TCPConn) bool {
	key := flowOf(addrPortOf(tcp.RemoteAddr()), addrPortOf(tcp.LocalAddr()))
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.awaitingTCP[key]
	// The offered connection is idle. Any other has had the same addresses
	// before it, and ended in the kernel's queue, or its dialer has chosen TCP.
	if n == nil || !isIdle(tcp) {
		return false
	}
	delete(l.awaitingTCP, key)
	n.tcp <- tcp
	return true
}

// negotiate ends with at most one connection in the queue.
func (l *listener) negotiate(ctx context.Context, n *negotiation) {
	stream, tcp, err := l.awaitConnections(ctx, n)
	if err == nil {
		err = l.prove(n, stream, tcp)
	}
	if err == nil {
		copyAddrs(stream, l.network, tcp)
		l.endNegotiation(n, stream)
		reset(tcp)
		return
	}

	l.endNegotiation(n, nil)
	select {
	case stream = <-n.stream:
	default:
	}
	select {
	case tcp = <-n.tcp:
	default:
	}
	if stream != nil {
		reset(stream)
	}
	switch {
	case tcp == nil:
	case errors.Is(err, errUndecided):
		reset(tcp) // the dialer may have switched, so TCP is not safe either
	default:
		l.stayOnTCP(tcp, &Fallback{[]cause{causeOfUnproven(n.transport, "the client's offer came to nothing", err)}})
	}
}

// endNegotiation forgets n. A stream that has won takes its place in the
// backlog, in the same step.
func (l *listener) endNegotiation(n *negotiation, won *rsock.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.awaitingTCP[n.flow] == n {
		delete(l.awaitingTCP, n.flow)
	}
	if l.awaitingStream[n.streamKey] == n {
		delete(l.awaitingStream, n.streamKey)
	}
	l.negotiating--
	if won != nil {
		l.enqueue(won)
	}
}

// awaitConnections waits for both connections, and for the dialer to ask for
// the proof. On failure it returns those that it has taken from n.
func (l *listener) awaitConnections(ctx context.Context, n *negotiation) (stream *rsock.Conn, tcp *net.TCPConn, err error) {
	if stream, tcp = l.awaitStream(ctx, n); stream == nil {
		return nil, tcp, context.Cause(ctx)
	}
	defer interruptWhenDone(ctx, stream)()

	// Reading from the start notices a dialer that withdraws.
	asked := make(chan error, 1)
	go func() { asked <- expect(stream, msgProve) }()
	if tcp == nil {
		select {
		case tcp = <-n.tcp:
		case err = <-asked:
			return stream, nil, cmp.Or(err, errors.New("the client asked for the proof too soon"))
		}
	}
	if n.transport == RDMA && l.host.underIPsec(l.routes, tcp) {
		if send(stream, msgIPsec) == nil {
			<-asked //nolint:errcheck // the dialer resets the stream once it has read that
		}
		return stream, tcp, errIPsec
	}
	if err = send(stream, msgMatched); err != nil {
		return stream, tcp, err
	}
	if err = <-asked; err == nil && !isIdle(tcp) {
		err = errors.New("the client went on over TCP")
	}
	return stream, tcp, err
}

// awaitStream also returns the TCP connection, if that comes first.
func (l *listener) awaitStream(ctx context.Context, n *negotiation) (stream *rsock.Conn, tcp *net.TCPConn) {
	for {
		select {
		case stream = <-n.stream:
			return stream, tcp
		case tcp = <-n.tcp:
			defer afterRunning(l.host.streamGrace, func() { n.cancel(errNoStream) })()
		case <-ctx.Done():
			return nil, tcp
		}
	}
}

// prove writes the proof and waits for the dialer's choice: the nonce, which
// only the TCP peer has seen, or the end of the stream.
//
// The dialer may now commit to either transport, write and close, unheard by a
// listener that is stopped or slow. So no timer ends this wait. Keepalive ends
// it if the dialer's host has died.
func (l *listener) prove(n *negotiation, stream *rsock.Conn, tcp *net.TCPConn) error {
	defer interruptWhenDone(l.ctx, stream)()
	if cfg := l.cfg.Stream; cfg.KeepAlive < 0 && !cfg.KeepAliveConfig.Enable {
		_ = stream.SetKeepAlive(true)
		defer func() { _ = stream.SetKeepAlive(false) }()
	}

	var nonce [nonceSize]byte
	_, _ = rand.Read(nonce[:]) // never fails
	proof := append(proofPrefix(n.marker, n.transport, stream.RemoteAddr(), stream.LocalAddr()), nonce[:]...)
	if err := send(tcp, proof...); err != nil {
		return errors.Join(errUndecided, err)
	}
	err := expect(stream, nonce[:]...)
	if err != nil && l.ctx.Err() != nil {
		return errUndecided
	}
	return err
}
