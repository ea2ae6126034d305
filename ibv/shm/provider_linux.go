package shm

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
)

const (
	// maxLinks bounds the links of a listener, and those that a provider dials.
	maxLinks = 4096
	// maxRendezvousAttempts bounds the rendezvous of one dial, to listeners that hang up.
	maxRendezvousAttempts = 3
)

var errRefused error = &ibv.RejectError{}

// A Provider makes links to other processes, or to its own. It holds no
// goroutine or descriptor while it has no listener and no device.
//
// Listen and Resolve act in the network namespace of the calling thread.
type Provider struct {
	users            []int
	dialed, accepted portTable

	// Tests replace these.
	strictOvercommit              func() (bool, error)
	commit                        func(pages []byte) error
	rendezvousTick, withdrawPause time.Duration

	mu           sync.Mutex
	links        map[place]*link
	inRendezvous map[place]*pendingRendezvous
}

// A pendingRendezvous is shared by the dials that need its link.
type pendingRendezvous struct {
	place  place
	socket *socket
	done   chan struct{}

	// Guarded by Provider.mu. The last waiter releases link.
	waiters int
	link    *link
	err     error
}

// New returns a provider.
func New(cfg Config) (*Provider, error) {
	for _, uid := range cfg.Users {
		if uid < 0 {
			return nil, invalid("Config.Users has the negative id %d", uid)
		}
	}
	return &Provider{
		users: slices.Clone(cfg.Users), links: map[place]*link{}, inRendezvous: map[place]*pendingRendezvous{},
		strictOvercommit: strictOvercommit, commit: commit, rendezvousTick: rendezvousTick, withdrawPause: withdrawPause,
	}, nil
}

// Resolve finds or makes the link to the listener that serves dst. It fails
// with ECONNREFUSED if there is none, and with [ibv.ErrNoRoute] if dst is not
// an address of this network namespace.
func (p *Provider) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	r, err := findRoute(opts.Source.Addr(), dst)
	if err != nil {
		return nil, err
	}
	bound := boundSource(r, opts.Source)
	if bound.Port() != 0 {
		if err := checkUnbound(bound); err != nil {
			return nil, err
		}
	}
	l, err := p.linkTo(ctx, r.namespace, r.target)
	if err != nil {
		return nil, err
	}
	e, err := l.dial(r, bound)
	if err != nil {
		l.Release()
		return nil, err
	}
	return e, nil
}

// boundSource is what a TCP socket would be bound to before it connects.
func boundSource(r route, asked netip.AddrPort) netip.AddrPort {
	addr := r.source
	if given := asked.Addr().Unmap(); !given.IsValid() || given.IsUnspecified() {
		addr = ipaddr.WildcardLike(addr)
	}
	return netip.AddrPortFrom(addr, asked.Port())
}

// linkTo returns a link with a reference for the caller.
func (p *Provider) linkTo(ctx context.Context, ns namespace, dst netip.AddrPort) (*link, error) {
	for attempt := 1; ; attempt++ {
		p.mu.Lock()
		if l := p.existingLink(ns, dst); l != nil {
			p.mu.Unlock()
			return l, nil
		}
		s, joined, err := p.joinRendezvous(ns, dst)
		p.mu.Unlock()
		if err != nil {
			return nil, err
		}
		l, err := p.await(ctx, s)
		// A rendezvous older than this dial may have been with an earlier listener. One
		// that hangs up may have a successor, or have tired of a dialer that was stopped.
		older := joined && attempt == 1
		switch {
		case err == nil && older && !l.takesRequests():
			l.Release()
		case err == nil || ctx.Err() != nil || attempt == maxRendezvousAttempts || !older && !errors.Is(err, errRefused):
			return l, err
		}
	}
}

func (p *Provider) existingLink(ns namespace, dst netip.AddrPort) *link {
	for _, n := range candidates(dst) {
		l := p.links[place{ns, n}]
		if l == nil || !ns.contains(l.socket) {
			continue
		}
		if l.tryRetain() {
			if l.takesRequests() {
				return l
			}
			l.Release()
		}
		delete(p.links, l.place)
	}
	return nil
}

func (p *Provider) joinRendezvous(ns namespace, dst netip.AddrPort) (s *pendingRendezvous, joined bool, err error) {
	for _, n := range candidates(dst) {
		if s := p.inRendezvous[place{ns, n}]; s != nil && ns.contains(s.socket) {
			s.waiters++
			return s, true, nil
		}
	}
	if len(p.links)+len(p.inRendezvous) >= maxLinks {
		return nil, false, links.Reached(unix.ENOMEM)
	}
	sock, n, err := connect(dst)
	if err != nil {
		return nil, false, err
	}
	s = &pendingRendezvous{place: place{ns, n}, socket: sock, done: make(chan struct{}), waiters: 1}
	p.inRendezvous[s.place] = s
	go p.runRendezvous(s)
	return s, false, nil
}

func (p *Provider) runRendezvous(s *pendingRendezvous) {
	l := newLink(p, s.socket, s.place)
	err := l.meetListener()
	if errors.Is(err, io.EOF) {
		err = errRefused
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	defer close(s.done)
	p.dropRendezvous(s)
	if err != nil || s.waiters == 0 {
		s.err = err
		l.releaseResources()
		return
	}
	s.link, p.links[s.place] = l, l
	l.start()
}

func (p *Provider) await(ctx context.Context, s *pendingRendezvous) (*link, error) {
	select {
	case <-s.done:
	case <-ctx.Done():
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	s.waiters--
	switch {
	case s.link != nil:
		if s.waiters > 0 {
			s.link.Retain()
		}
		return s.link, nil
	case s.err != nil:
		return nil, s.err
	case s.waiters == 0:
		p.dropRendezvous(s)
		s.socket.shutdown()
	}
	return nil, ctx.Err()
}

func (p *Provider) dropRendezvous(s *pendingRendezvous) {
	if p.inRendezvous[s.place] == s {
		delete(p.inRendezvous, s.place)
	}
}

func (p *Provider) forget(l *link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.links[l.place] == l {
		delete(p.links, l.place)
	}
}
