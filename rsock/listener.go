package rsock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/acceptqueue"
	"github.com/rsock-go/rnet/internal/leaf/bubble"
	"github.com/rsock-go/rnet/internal/leaf/logging"
)

// A Listener accepts streams on every device that its address covers. It
// completes handshakes on its own, so a dialer never waits for Accept.
type Listener struct {
	state   *listener
	cleanup runtime.Cleanup
}

// A listener is a Listener's state. The engine refers only to this, so that the
// collector can tell when the program has dropped the Listener.
type listener struct {
	stack    *Stack
	cfg      ListenConfig
	requests ibv.Listener
	addr     *net.TCPAddr
	stopped  chan struct{}
	queue    *acceptqueue.Queue[*stream]

	mu sync.Mutex
	// handshakes counts requests from their arrival until they are in the queue.
	handshakes int
	// opening wait for their dialer's first message, each with what to call if
	// it never comes.
	opening map[*stream]func()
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
	l := &listener{
		stack: s, cfg: cfg, requests: requests, addr: net.TCPAddrFromAddrPort(requests.Addr()),
		stopped: make(chan struct{}), opening: map[*stream]func(){},
	}
	l.queue = acceptqueue.New[*stream](s.cfg.Network, l.addr)

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		_ = requests.Close()
		return nil, net.ErrClosed
	}
	s.listeners[l] = struct{}{}
	go l.serve()
	handle := &Listener{state: l}
	handle.cleanup = bubble.CloseWhenDropped(handle, l.close)
	return handle, nil
}

func (l *listener) serve() {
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

// refuse tells the dialer why, if that is a wire.Refusal. detail is for the log.
func refuse(endpoint ibv.Endpoint, why, detail error) {
	logging.Logger().Info("request refused", "local", endpoint.LocalAddr().String(),
		"remote", endpoint.RemoteAddr().String(), "error", cmp.Or(detail, why).Error())
	if reason, ok := errors.AsType[wire.Refusal](why); ok {
		_ = endpoint.Reject(reason.Marshal())
	}
	_ = endpoint.Close() // this rejects too
}

func (l *listener) enterBacklog() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.handshakes+l.queue.Len() >= l.cfg.Backlog {
		return false
	}
	l.handshakes++
	return true
}

// leaveBacklog forgets a request that failed, and its connection if it has one.
func (l *listener) leaveBacklog(c *stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.handshakes--
	if abandoned := l.opening[c]; abandoned != nil {
		abandoned()
	}
	delete(l.opening, c)
}

// screen asks the program about a request.
func (l *listener) screen(req Request) (abandoned func(), refusal error) {
	if l.cfg.Admit != nil && !l.cfg.Admit(req) {
		return nil, wire.RefusedFilter
	}
	if l.cfg.Screen != nil {
		abandoned, refusal = l.cfg.Screen(req)
	}
	if abandoned == nil {
		abandoned = func() {}
	}
	return abandoned, refusal
}

func (l *listener) answer(endpoint ibv.Endpoint) {
	turnDown := func(why, detail error) {
		l.leaveBacklog(nil)
		refuse(endpoint, why, detail)
	}
	peer, err := wire.ParseHello(endpoint.PrivateData())
	if _, ok := errors.AsType[*wire.VersionError](err); ok {
		turnDown(wire.RefusedVersion, err)
		return
	} else if err != nil {
		turnDown(wire.RefusedHandshake, err)
		return
	}
	abandoned, err := l.screen(Request{endpoint.LocalAddr(), endpoint.RemoteAddr(), peer.Tag})
	if err != nil {
		turnDown(err, nil)
		return
	}
	c, err := l.stack.newConn(context.Background(), endpoint, l.cfg.Config, peer.Tag)
	if err != nil {
		abandoned()
		turnDown(wire.RefusedResources, err)
		return
	}
	params := c.terms(peer.Versions, nil)
	err = net.ErrClosed
	if l.adopt(c, peer, abandoned) {
		err = endpoint.Accept(params)
	} else {
		abandoned()
	}
	_ = c.endSetup(err) // one failed handshake is no error of the listener's
	c.poller.rest()
}

// adopt starts the wait for c's opening message, unless either end has ended.
func (l *listener) adopt(c *stream, peer wire.Hello, abandoned func()) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.agree(peer, phaseAccepting); l.queue.Closed() || c.phase != phaseAccepting {
		l.handshakes--
		return false
	}
	l.opening[c] = abandoned
	c.listener = l
	c.setDepending(true)
	c.bePatient(l.cfg.HandshakeTimeout)
	return true
}

// opened queues c for Accept. The caller holds c.mu.
func (l *listener) opened(c *stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.queue.Push(c) {
		delete(l.opening, c)
		l.handshakes--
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
	defer runtime.KeepAlive(l)
	c, err := l.state.queue.Accept()
	if err != nil {
		return nil, err
	}
	return c.handOver(), nil
}

// Addr returns a *net.TCPAddr, which callers must not change.
func (l *Listener) Addr() net.Addr { return l.state.addr }

// SetDeadline sets the deadline for Accept, calls already blocked too.
func (l *Listener) SetDeadline(t time.Time) error {
	defer runtime.KeepAlive(l)
	return l.state.queue.SetDeadline(t)
}

// Close frees the port and resets the connections that Accept has not returned.
// The collector does the same for a listener that the program has dropped.
func (l *Listener) Close() error {
	defer runtime.KeepAlive(l)
	l.cleanup.Stop()
	return l.state.close()
}

func (l *listener) close() error {
	unaccepted, err := l.queue.Close()
	if err != nil {
		return err
	}
	l.mu.Lock()
	unaccepted = slices.AppendSeq(unaccepted, maps.Keys(l.opening))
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
