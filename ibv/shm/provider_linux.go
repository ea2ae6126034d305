package shm

import (
	"cmp"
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
	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

const (
	// maxLinks bounds the links that a provider accepts, and those that it dials.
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
	users []int
	// arenaSize is mapped from the start, and spareSize as it is needed.
	arenaSize, spareSize int
	dialed, accepted     portTable
	sites                sites
	spare                spare
	holdings             holdings
	// watcher has the socket of every link.
	watcher pollfile.Set

	// Tests replace these.
	strictOvercommit              func() (bool, error)
	commit                        func(pages []byte) error
	rendezvousTick, withdrawPause time.Duration
	sweepPeriod                   time.Duration

	// mu guards what the provider knows as a dialer.
	mu           sync.Mutex
	links        map[*link]*peer
	peers        map[peerKey]*peer
	names        map[place]*peer
	inRendezvous map[place]*pendingRendezvous
}

// A pendingRendezvous is shared by the dials to one listener.
type pendingRendezvous struct {
	place  place
	socket *socket
	// optional is that of the first dial. The others need the link no more than it does.
	optional *ibv.Optional
	// abandoned is closed if every waiter leaves before done is.
	done, abandoned chan struct{}
	// making is set if socket becomes that of a new link.
	making *peer

	// Guarded by Provider.mu. The last waiter releases the link of met.
	waiters int
	met     meeting
	err     error
}

// New returns a provider.
func New(cfg Config) (*Provider, error) {
	for _, uid := range cfg.Users {
		if uid < 0 {
			return nil, invalid("Config.Users has the negative id %d", uid)
		}
	}
	first, spare := cmp.Or(cfg.ReceiveMemory, maxArenaSize), cfg.SpareReceiveMemory
	if first < 0 || spare < 0 || first > maxArenaSize-spare {
		return nil, invalid("Config.ReceiveMemory and SpareReceiveMemory are %d and %d, and must add up to at most %d", first, spare, maxArenaSize)
	}
	whole := roundUp(first+spare, arenaStep)
	first = roundUp(first, arenaStep)
	return &Provider{
		arenaSize: first, spareSize: whole - first, sweepPeriod: sweepPeriod,
		users: slices.Clone(cfg.Users), inRendezvous: map[place]*pendingRendezvous{},
		links: map[*link]*peer{}, peers: map[peerKey]*peer{}, names: map[place]*peer{},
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
	find, venue := findRoute, opts.Path.Venue
	if venue != nil {
		find = venueRoute
	}
	r, err := find(opts.Source.Addr(), dst)
	if err != nil {
		return nil, err
	}
	bound := boundSource(r, opts.Source)
	if bound.Port() != 0 && venue == nil {
		if err := checkUnbound(bound); err != nil {
			return nil, err
		}
	}
	l, err := p.linkTo(ctx, r.namespace, r.target, venue, opts.Optional)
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
func (p *Provider) linkTo(ctx context.Context, ns namespace, dst netip.AddrPort, venue ibv.Venue, o *ibv.Optional) (*link, error) {
	for attempt := 1; ; attempt++ {
		p.mu.Lock()
		if l := p.existingLink(ns, dst); l != nil {
			p.mu.Unlock()
			return l, nil
		}
		s, joined, err := p.joinRendezvous(ns, dst, venue, o)
		p.mu.Unlock()
		if errors.Is(err, errCrowded) {
			if err = awaitTurn(ctx); err == nil {
				attempt--
				continue
			}
		}
		if err != nil {
			return nil, err
		}
		l, err := p.await(ctx, s)
		// A rendezvous older than this dial may have been with an earlier listener. One
		// that hangs up may have a successor, or have tired of a dialer that was stopped.
		older := joined && attempt == 1
		switch {
		case err == nil && older && !s.met.holds():
			l.Release()
		case err == nil || ctx.Err() != nil || attempt == maxRendezvousAttempts || !older && !errors.Is(err, errRefused):
			return l, err
		}
	}
}

func (p *Provider) joinRendezvous(ns namespace, dst netip.AddrPort, venue ibv.Venue, o *ibv.Optional) (s *pendingRendezvous, joined bool, err error) {
	for _, n := range candidates(dst) {
		if s := p.inRendezvous[place{ns, n}]; s != nil && s.socket.need <= needOf(o) && ns.contains(s.socket) {
			s.waiters++
			return s, true, nil
		}
	}
	if o != nil && len(p.inRendezvous) >= rendezvousShare() {
		return nil, false, errCrowded
	}
	if len(p.inRendezvous) >= maxLinks {
		return nil, false, links.Reached(unix.ENOMEM)
	}
	sock, n, err := reach(dst, venue)
	if err != nil {
		return nil, false, err
	}
	sock.need = needOf(o)
	s = &pendingRendezvous{place: place{ns, n}, socket: sock, optional: o, done: make(chan struct{}), abandoned: make(chan struct{}), waiters: 1}
	p.inRendezvous[s.place] = s
	go p.runRendezvous(s)
	return s, false, nil
}

func (p *Provider) runRendezvous(s *pendingRendezvous) {
	met, err := p.meet(s)
	if errors.Is(err, io.EOF) {
		err = errRefused
	}
	if err = s.socket.reportShortage(err); s.making == nil {
		s.socket.close()
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	defer close(s.done)
	p.dropRendezvous(s)
	if s.making != nil {
		defer close(s.making.settled)
	}
	switch s.err = err; {
	case err == nil && s.waiters > 0:
		if s.met = met; s.making != nil {
			met.link.start()
		}
		p.file(s.place, met)
	case s.making != nil:
		p.dropPeer(s.making)
		s.making.link.releaseResources()
	case err == nil:
		met.link.Release()
	}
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
	case s.met.peer != nil:
		if s.waiters > 0 {
			s.met.link.Retain()
		}
		return s.met.link, nil
	case s.err != nil:
		return nil, s.err
	case s.waiters == 0:
		p.dropRendezvous(s)
		s.socket.shutdown()
		close(s.abandoned)
	}
	return nil, ctx.Err()
}

func (p *Provider) dropRendezvous(s *pendingRendezvous) {
	if p.inRendezvous[s.place] == s {
		delete(p.inRendezvous, s.place)
	}
}
