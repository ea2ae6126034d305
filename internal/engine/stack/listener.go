package stack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/acceptqueue"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/logging"
)

const (
	// DefaultBacklog is the ListenConfig.Backlog that zero stands for.
	DefaultBacklog          = 4096
	defaultHandshakeTimeout = 10 * time.Second
)

// ListenConfig is rsock.ListenConfig, with more for the negotiation.
type ListenConfig struct {
	Config
	Backlog  int
	IPv6Only bool
	// Screen, if set, decides on each request before a queue pair is spent on it.
	// An error refuses the request. Otherwise abandoned, unless nil, is called if
	// the handshake fails. That must not block, or call the listener.
	Screen   func(Request) (abandoned func(), refusal error)
	Preamble stream.Preamble
	// MakeRoom is as in [DialConfig], for a request that Screen has passed.
	MakeRoom func(context.Context, Request) bool
	Optional *ibv.Optional
}

// A Request is a dialer's attempt.
type Request struct {
	Local, Remote netip.AddrPort
	Tag           []byte
}

// A Listener is rsock.Listener, under another name. Whoever takes a stream from it
// must hand that over to the program.
type Listener = acceptqueue.Listener[*stream.Stream]

type listener struct {
	stack    *Stack
	cfg      ListenConfig
	requests ibv.Listener
	stopped  chan struct{}
	queue    *acceptqueue.Queue[*stream.Stream]

	mu sync.Mutex
	// handshakes counts requests from their arrival until they are in the queue.
	handshakes int
	// opening wait for their dialer's first message, each with what to call if
	// it never comes.
	opening map[*stream.Stream]func()
}

// Listen is rsock.Stack.Listen.
func (s *Stack) Listen(addr netip.AddrPort, cfg ListenConfig) (*Listener, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	if cfg.Backlog < 0 {
		return nil, fmt.Errorf("field Backlog is negative: %d", cfg.Backlog)
	}
	cfg.Backlog = cmp.Or(cfg.Backlog, DefaultBacklog)
	cfg.HandshakeTimeout = cmp.Or(cfg.HandshakeTimeout, defaultHandshakeTimeout)
	opts := ibv.ListenOptions{Backlog: max(cfg.Backlog, DefaultBacklog), IPv6Only: cfg.IPv6Only, Path: cfg.path(), Optional: cfg.Optional}
	requests, err := s.provider.Listen(addr, opts)
	if err != nil {
		return nil, err
	}
	l := &listener{
		stack: s, cfg: cfg, requests: requests, stopped: make(chan struct{}), opening: map[*stream.Stream]func(){},
		queue: acceptqueue.New[*stream.Stream](s.network, net.TCPAddrFromAddrPort(requests.Addr())),
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.listeners == nil {
		_ = requests.Close()
		return nil, net.ErrClosed
	}
	s.listeners[l] = struct{}{}
	go l.serve()
	return l.queue.HandOver(l), nil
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
		_ = endpoint.Reject(reason.Marshal(stream.Versions))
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

func (l *listener) answer(endpoint ibv.Endpoint) {
	turnDown := func(why, detail error) {
		l.Abandoned(nil)
		refuse(endpoint, why, detail)
	}
	peer, err := wire.ParseHello(endpoint.PrivateData(), stream.Versions)
	if _, ok := errors.AsType[*wire.VersionError](err); ok {
		turnDown(wire.RefusedVersion, err)
		return
	} else if err != nil {
		turnDown(wire.RefusedHandshake, err)
		return
	}
	var abandoned func()
	request := Request{endpoint.LocalAddr(), endpoint.RemoteAddr(), peer.Tag}
	if l.cfg.Screen != nil {
		if abandoned, err = l.cfg.Screen(request); err != nil {
			turnDown(err, nil)
			return
		}
	}
	makeRoom := func(ctx context.Context) bool { return l.cfg.MakeRoom != nil && l.cfg.MakeRoom(ctx, request) }
	path, err := l.stack.newStream(context.Background(), endpoint, &l.cfg.Config, peer.Tag, l.cfg.Preamble, makeRoom)
	if err != nil {
		if abandoned != nil {
			abandoned()
		}
		turnDown(wire.RefusedResources, err)
		return
	}
	l.mu.Lock()
	l.opening[path] = abandoned
	l.mu.Unlock()
	if l.queue.Closed() { // perhaps before it could see path
		path.Reset()
	}
	path.Accept(peer, l.cfg.HandshakeTimeout, l)
}

// Opened queues a stream for Accept.
func (l *listener) Opened(s *stream.Stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.queue.Push(s) {
		delete(l.opening, s)
		l.handshakes--
	}
}

// Abandoned forgets a request that failed, and its stream if it has one.
func (l *listener) Abandoned(s *stream.Stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.handshakes--
	if abandoned := l.opening[s]; abandoned != nil {
		abandoned()
	}
	delete(l.opening, s)
}

func (l *listener) Close() error {
	unaccepted, err := l.queue.Close()
	if err != nil {
		return err
	}
	l.mu.Lock()
	unaccepted = slices.AppendSeq(unaccepted, maps.Keys(l.opening))
	l.mu.Unlock()

	_ = l.requests.Close() // the port is free even if a removed device objects
	<-l.stopped
	for _, s := range unaccepted {
		s.Reset()
	}
	l.stack.mu.Lock()
	defer l.stack.mu.Unlock()
	delete(l.stack.listeners, l)
	return nil
}
