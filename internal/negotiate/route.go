package negotiate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

const errOtherNamespace = restriction("the connection was dialed in another network namespace than the process's")

var errNotAttached = errors.New("the connection cannot take a new path")

// A route is what a dialer keeps to make later paths. One attempt uses it at a time.
type route struct {
	host      *Host
	transport Transport
	cfg       stack.Config
	timeout   time.Duration
	netns     uint64

	secret secret
	serial uint32
	// first is the pair that the dial used or tried. pinned says that LocalAddr chose its local end.
	first  pair
	pinned bool
	// door is the listener's port for later paths, and remotes are its addresses.
	door    uint16
	remotes []netip.Addr
}

func (a *attempt) routeTo(g *greeting) route {
	transport := a.mark.transport
	r := route{
		host: a.host, transport: transport, cfg: a.Stream, timeout: cmp.Or(a.NegotiationTimeout, defaultNegotiationTimeout),
		netns: a.netns, secret: g.secret, pinned: !isWildcard(a.local), door: g.door,
	}
	if r.first.remote = a.addrOn(transport, a.dst).Addr(); r.first.remote == a.dst.Addr() {
		r.first.local = addrPortOf(a.tcp.LocalAddr()).Addr()
	}
	if a.stream != nil {
		r.first = pairOf(a.stream)
	}
	if !r.first.remote.IsLoopback() {
		r.remotes = slices.DeleteFunc(g.addrs, func(addr netip.Addr) bool { return addr.Is4() != r.first.remote.Is4() })
	}
	return r
}

// candidates returns the pairs that may lead to the door, the dial's own first.
func (r *route) candidates() []pair {
	all, locals := []pair{r.first}, []netip.Addr{r.first.local}
	if !r.pinned && len(r.remotes) > 0 {
		locals = append(locals, onePerPort(r.host.fabricAddrs(r.cfg.Path).active, r.first.local)...)
	}
	for _, local := range locals {
		for _, remote := range append([]netip.Addr{r.first.remote}, r.remotes...) {
			key := pair{local, remote}
			if (!local.IsValid() || local.Is4() == remote.Is4()) && !slices.Contains(all, key) {
				all = append(all, key)
			}
		}
	}
	return all
}

// tryPair makes one attempt at a path, or says how long to wait for a pair to
// try. With neither a pair nor a wait nor an error, current is as good as any.
func (r *route) tryPair(ctx context.Context, conn *anchor.Conn, current pair, busy bool) (joined pair, wait time.Duration, err error) {
	if r.netns != processNamespace() {
		return pair{}, 0, errOtherNamespace
	}
	select {
	case r.host.joins <- struct{}{}:
		defer func() { <-r.host.joins }()
	case <-ctx.Done():
		return pair{}, 0, ctx.Err()
	}
	if r.transport == SHM {
		joined, err = r.dial(ctx, conn, r.first, false)
		return joined, 0, err
	}
	began := time.Now()
	c := r.host.pairs.choose(r.candidates(), current, began)
	if !c.try {
		return pair{}, min(c.wait, addrsLifetime), nil // a port that comes up is one more to try
	}
	defer func() { r.host.pairs.release(c, err != nil && blamesPair(err)) }()
	joined, err = r.dial(ctx, conn, c.pair, busy)
	switch _, faulty := errors.AsType[*faultError](err); {
	case ctx.Err() != nil || err != nil && !blamesPair(err):
	case err == nil || faulty:
		r.host.pairs.noteCheck(c.pair, err, time.Now())
		r.host.pairs.noteCheck(cmp.Or(joined, c.pair), err, time.Now())
	default:
		r.host.pairs.noteFailure(c.pair, began) // or a timeout would add to the time to return
	}
	return joined, 0, err
}

// blamesPair reports whether an attempt on RDMA that failed so is held against its pair of ports.
func blamesPair(err error) bool {
	return !lacksRoom(err) && !errors.Is(err, wire.RefusedJoin) && !errors.Is(err, errNotAttached)
}

// lacksRoom reports whether either end is out of queue pairs or memory.
func lacksRoom(err error) bool {
	return errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.ENOMEM) || errors.Is(err, wire.RefusedResources)
}

// dial makes a path over a pair and gives it to conn.
func (r *route) dial(ctx context.Context, conn *anchor.Conn, over pair, busy bool) (joined pair, err error) {
	fast, err := r.host.stack(r.transport)
	if err != nil {
		return pair{}, err
	}
	r.serial++
	t := ticket{id: r.secret.id, serial: r.serial}
	cfg := stack.DialConfig{Config: r.cfg, Source: netip.AddrPortFrom(over.local, 0), Preamble: dialerPreamble}
	if busy {
		t.terms, cfg.MakeRoom = termBusy, r.host.anchored.MakeRoom
	}
	cfg.Tag = t.encode(&r.secret)
	dialing, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	s, err := fast.Dial(dialing, netip.AddrPortFrom(over.remote, r.door), cfg)
	if err != nil {
		return pair{}, err
	}

	var asked terms
	if joined = pairOf(s); r.transport == RDMA && !r.host.pairs.proven(joined) {
		asked = termCheck
	}
	joining, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	conn.Expect(true)
	defer conn.Expect(false)
	if err = join(joining, s, r.transport, &r.secret, r.serial, asked); err == nil {
		if err = conn.Attach(s); err != nil {
			err = fmt.Errorf("%w: %w", errNotAttached, err)
		}
	}
	if err != nil {
		s.Reset()
	}
	return joined, err
}
