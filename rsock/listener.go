package rsock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/logging"
	"github.com/rsock-go/rnet/internal/wire"
)

// A Listener accepts streams on every device that its address covers. It
// completes handshakes on its own, so a dialer never waits for Accept.
type Listener struct {
	stack    *Stack
	cfg      ListenConfig
	requests ibv.Listener
	addr     *net.TCPAddr
	stopped  chan struct{}

	mu      sync.Mutex
	changed sync.Cond
	closed  bool
	// backlog counts requests from their arrival until Accept returns them.
	backlog int
	// opening wait for their dialer's first message, and ready for Accept.
	opening  map[*stream]struct{}
	ready    []*stream
	deadline deadline
}

var _ net.Listener = (*Listener)(nil)

// Listen binds addr, where port 0 picks a free port. Its error is a bare cause,
// as that of [Stack.Dial] is.
func (s *Stack) Listen(addr netip.AddrPort, cfg ListenConfig) (*Listener, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	if cfg.Backlog < 0 {
		return nil, fmt.Errorf("field Backlog is negative: %d", cfg.Backlog)
	}
	cfg.Backlog = cmp.Or(cfg.Backlog, DefaultBacklog)
	cfg.HandshakeTimeout = cmp.Or(cfg.HandshakeTimeout, defaultHandshakeTimeout)
	opts := ibv.ListenOptions{Backlog: max(cfg.Backlog, DefaultBacklog), IPv6Only: cfg.IPv6Only, Path: cfg.path()}
	requests, err := s.provider.Listen(addr, opts)
	if err != nil {
		return nil, err
	}
	l := &Listener{
		stack: s, cfg: cfg, requests: requests, addr: net.TCPAddrFromAddrPort(requests.Addr()),
		stopped: make(chan struct{}), opening: map[*stream]struct{}{},
	}
	l.changed.L = &l.mu

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		_ = requests.Close()
		return nil, net.ErrClosed
	}
	s.listeners[l] = struct{}{}
	go l.serve()
	return l, nil
}

func (l *Listener) serve() {
	defer close(l.stopped)
	for {
		endpoint, err := l.requests.Accept()
		if err != nil {
			return
		}
		if l.enterBacklog() {
			go l.answer(endpoint)
		} else {
			refuse(endpoint, wire.RefusedBacklog, nil)
		}
	}
}

func refuse(endpoint ibv.Endpoint, why wire.Refusal, detail error) {
	logging.Logger().Info("request refused", "local", endpoint.LocalAddr().String(),
		"remote", endpoint.RemoteAddr().String(), "error", cmp.Or(detail, error(why)).Error())
	_ = endpoint.Reject(why.Marshal()) // closing it rejects too
	_ = endpoint.Close()
}

func (l *Listener) enterBacklog() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.backlog >= l.cfg.Backlog {
		return false
	}
	l.backlog++
	return true
}

// leaveBacklog forgets a request that failed, and its connection if it has one.
func (l *Listener) leaveBacklog(c *stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.backlog--
	delete(l.opening, c)
}

// screen reads a request, and says why to refuse it or else zero.
func (l *Listener) screen(endpoint ibv.Endpoint) (wire.Hello, wire.Refusal, error) {
	peer, err := wire.ParseHello(endpoint.PrivateData())
	if _, ok := errors.AsType[*wire.VersionError](err); ok {
		return peer, wire.RefusedVersion, err
	}
	if err != nil {
		return peer, wire.RefusedHandshake, err
	}
	if l.cfg.Admit != nil && !l.cfg.Admit(Request{endpoint.LocalAddr(), endpoint.RemoteAddr(), peer.Tag}) {
		return peer, wire.RefusedFilter, nil
	}
	return peer, 0, nil
}

func (l *Listener) answer(endpoint ibv.Endpoint) {
	var c *stream
	peer, refusal, err := l.screen(endpoint)
	if refusal == 0 {
		// Nothing below waits for the peer, so there is nothing to cancel.
		if c, err = l.stack.newConn(context.Background(), func(error) {}, endpoint, l.cfg.Config, peer.Tag); err != nil {
			refusal = wire.RefusedResources
		}
	}
	if refusal != 0 {
		l.leaveBacklog(nil)
		refuse(endpoint, refusal, err)
		return
	}
	params := c.terms(peer.Versions, nil)
	err = net.ErrClosed
	if l.adopt(c, peer) {
		err = endpoint.Accept(params)
	}
	_ = c.endSetup(err) // one failed handshake is no error of the listener's
	c.poller.rest()
}

// adopt starts the wait for c's opening message, unless either end has ended.
func (l *Listener) adopt(c *stream, peer wire.Hello) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.agree(peer, phaseAccepting); l.closed || c.phase != phaseAccepting {
		l.backlog--
		return false
	}
	l.opening[c] = struct{}{}
	c.listener = l
	c.setDepending(true)
	c.phaseDeadline.set(time.Now().Add(l.cfg.HandshakeTimeout), c)
	return true
}

// opened queues c for Accept. The caller holds c.mu.
func (l *Listener) opened(c *stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		delete(l.opening, c)
		l.ready = append(l.ready, c)
		l.changed.Signal()
	}
}

// Accept is [Listener.AcceptConn] for the net.Listener interface.
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptConn()
	if err != nil {
		return nil, err
	}
	return c, nil
}

// AcceptConn waits for the next connection. It fails only when the listener is
// closed or its deadline passes.
func (l *Listener) AcceptConn() (*Conn, error) {
	c, err := l.next()
	if err != nil {
		return nil, err
	}
	return c.handOver(), nil
}

func (l *Listener) next() (*stream, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for {
		switch {
		case l.closed:
			return nil, l.opError("accept", net.ErrClosed)
		case l.deadline.expired:
			return nil, l.opError("accept", os.ErrDeadlineExceeded)
		case len(l.ready) > 0:
			c := l.ready[0]
			l.ready[0], l.ready = nil, l.ready[1:]
			l.backlog--
			return c, nil
		}
		l.changed.Wait()
	}
}

// Addr returns a *net.TCPAddr, which callers must not change.
func (l *Listener) Addr() net.Addr { return l.addr }

// SetDeadline sets the deadline for Accept, calls already blocked too.
func (l *Listener) SetDeadline(t time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return l.opError("set", net.ErrClosed)
	}
	l.deadline.set(t, l)
	l.changed.Broadcast()
	return nil
}

func (l *Listener) checkDeadlines() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.deadline.check() {
		l.changed.Broadcast()
	}
}

// Close frees the port and resets the connections that Accept has not returned.
func (l *Listener) Close() error {
	l.mu.Lock()
	if l.closed {
		l.mu.Unlock()
		return l.opError("close", net.ErrClosed)
	}
	l.closed = true
	unaccepted := slices.AppendSeq(l.ready, maps.Keys(l.opening))
	l.ready = nil
	l.deadline.clear()
	l.changed.Broadcast()
	l.mu.Unlock()

	_ = l.requests.Close() // the port is free even if a removed device objects
	<-l.stopped
	for _, c := range unaccepted {
		c.reset()
	}
	l.stack.mu.Lock()
	defer l.stack.mu.Unlock()
	delete(l.stack.listeners, l)
	return nil
}

func (l *Listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.stack.cfg.Network, Addr: l.addr, Err: err}
}
