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

	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

// These end a negotiation only before the proof, while TCP is still sure to be
// the dialer's carrier.
const (
	// noticeLifetime bounds everything from the announcement to the proof.
	noticeLifetime = 10 * time.Second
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

// An arrival identifies the stream of an announcement.
type arrival struct {
	announcement
	kind Kind
	from netip.AddrPort
}

// A notice is the listener's side of one negotiation. Its channels are filled
// at most once, under the listener's lock, as it leaves the matching map.
type notice struct {
	arrival
	stream chan *rsock.Conn
	tcp    chan *net.TCPConn
	// dismiss ends the negotiation if no proof has been written.
	dismiss context.CancelCauseFunc
}

// post judges a request and puts it on the board. It runs before the dialer
// hears an answer, so the notice is there before the TCP connection can be.
func (l *listener) post(kind Kind, req rsock.Request) (abandoned func(), refusal error) {
	a, err := decodeAnnouncement(req.Tag)
	switch {
	case err != nil:
		return nil, err
	case !l.speaksFor(kind, req.Remote, a.flow.source):
		return nil, wire.RefusedOfferSource
	case !l.cfg.admits(a.flow.source):
		return nil, wire.RefusedFilter
	}
	key := arrival{a, kind, canonical(req.Remote)}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.queue.Closed():
		return nil, net.ErrClosed
	case l.queue.Len()+l.negotiating >= l.backlog:
		return nil, wire.RefusedBacklog
	case l.arriving[key] != nil:
		return nil, fmt.Errorf("announcement made twice: %w", wire.RefusedHandshake)
	}
	if stale := l.board[a.flow]; stale != nil {
		stale.dismiss(errReplaced)
	}
	ctx, dismiss := context.WithCancelCause(l.ctx)
	n := &notice{key, make(chan *rsock.Conn, 1), make(chan *net.TCPConn, 1), dismiss}
	l.board[a.flow], l.arriving[key] = n, n
	l.negotiating++
	l.queue.RecheckDemand()
	l.workers.Go(func() {
		defer dismiss(nil)
		defer afterRunning(l.host.noticeLifetime, func() { dismiss(errExpired) })()
		l.negotiate(ctx, n)
	})
	return func() { dismiss(errNoStream) }, nil
}

// speaksFor reports whether the stream's peer is on the host that has the
// address source. Any other could have a proof written to a stranger.
func (l *listener) speaksFor(kind Kind, peer, source netip.AddrPort) bool {
	if kind == SHM {
		// An shm peer names its own address, but is known to be on this host.
		local, known := l.routes.IsLocal(source.Addr(), 0)
		return local || !known && isLocal(source)
	}
	return sameHost(peer, source) || sameHost(peer, l.cfg.addrOn(kind, source))
}

func (l *listener) acceptStreams(kind Kind, ln *rsock.Listener) {
	for {
		stream, err := ln.AcceptConn()
		if err != nil {
			return
		}
		a, _ := decodeAnnouncement(stream.Tag()) // post has checked it
		key := arrival{a, kind, canonical(addrPortOf(stream.RemoteAddr()))}
		l.mu.Lock()
		n := l.arriving[key]
		if n != nil {
			delete(l.arriving, key)
			n.stream <- stream
		}
		l.mu.Unlock()
		if n == nil {
			reset(stream)
		}
	}
}

// match hands tcp to the negotiation that announced it, if there is one.
func (l *listener) match(tcp *net.TCPConn) bool {
	key := flowOf(addrPortOf(tcp.RemoteAddr()), addrPortOf(tcp.LocalAddr()))
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.board[key]
	// The announced connection is silent. Any other has had the same addresses
	// before it, and ended in the kernel's queue, or its dialer has chosen TCP.
	if n == nil || !silent(tcp) {
		return false
	}
	delete(l.board, key)
	n.tcp <- tcp
	return true
}

// negotiate ends with at most one connection in the queue.
func (l *listener) negotiate(ctx context.Context, n *notice) {
	stream, tcp, err := l.meet(ctx, n)
	if err == nil {
		err = l.prove(n, stream, tcp)
	}
	if err == nil {
		takeAddrs(stream, l.network, tcp)
		l.retire(n, stream)
		reset(tcp)
		return
	}

	l.retire(n, nil)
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
		l.keep(tcp, &Fallback{[]cause{causeOfUnproven(n.kind, "the client's offer came to nothing", err)}})
	}
}

// retire takes n off the board. A stream that has won takes its place in the
// backlog, in the same step.
func (l *listener) retire(n *notice, won *rsock.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.board[n.flow] == n {
		delete(l.board, n.flow)
	}
	if l.arriving[n.arrival] == n {
		delete(l.arriving, n.arrival)
	}
	l.negotiating--
	if won != nil {
		l.enqueue(won)
	}
}

// meet waits for both connections, and for the dialer's leave to write the
// proof. On failure it returns those that it has taken from n.
func (l *listener) meet(ctx context.Context, n *notice) (stream *rsock.Conn, tcp *net.TCPConn, err error) {
	if stream, tcp = l.awaitStream(ctx, n); stream == nil {
		return nil, tcp, context.Cause(ctx)
	}
	defer interruptWhenDone(ctx, stream)()

	// Reading from the start notices a dialer that withdraws.
	leave := make(chan error, 1)
	go func() { leave <- expect(stream, msgProve) }()
	if tcp == nil {
		select {
		case tcp = <-n.tcp:
		case err = <-leave:
			return stream, nil, cmp.Or(err, errors.New("the client asked for the proof too soon"))
		}
	}
	if n.kind == RDMA && l.host.underIPsec(l.routes, tcp) {
		if send(stream, msgIPsec) == nil {
			<-leave //nolint:errcheck // the dialer resets the stream once it has heard
		}
		return stream, tcp, errIPsec
	}
	if err = send(stream, msgMatched); err != nil {
		return stream, tcp, err
	}
	if err = <-leave; err == nil && !silent(tcp) {
		err = errors.New("the client went on over TCP")
	}
	return stream, tcp, err
}

// awaitStream also returns the TCP connection, if that comes first.
func (l *listener) awaitStream(ctx context.Context, n *notice) (stream *rsock.Conn, tcp *net.TCPConn) {
	for {
		select {
		case stream = <-n.stream:
			return stream, tcp
		case tcp = <-n.tcp:
			defer afterRunning(l.host.streamGrace, func() { n.dismiss(errNoStream) })()
		case <-ctx.Done():
			return nil, tcp
		}
	}
}

// prove writes the proof and waits for the dialer's choice: the nonce, which
// only the TCP peer has seen, or the end of the stream.
//
// The dialer may now commit to either carrier, write and close, unheard by a
// listener that is stopped or slow. So no timer ends this wait. Keepalive ends
// it if the dialer's host has died.
func (l *listener) prove(n *notice, stream *rsock.Conn, tcp *net.TCPConn) error {
	defer interruptWhenDone(l.ctx, stream)()
	if cfg := l.cfg.Stream; cfg.KeepAlive < 0 && !cfg.KeepAliveConfig.Enable {
		_ = stream.SetKeepAlive(true)
		defer func() { _ = stream.SetKeepAlive(false) }()
	}

	var nonce [nonceSize]byte
	_, _ = rand.Read(nonce[:]) // never fails
	proof := append(proofPrefix(n.marker, n.kind, stream.RemoteAddr(), stream.LocalAddr()), nonce[:]...)
	if err := send(tcp, proof...); err != nil {
		return errors.Join(errUndecided, err)
	}
	err := expect(stream, nonce[:]...)
	if err != nil && l.ctx.Err() != nil {
		return errUndecided
	}
	return err
}
