package negotiate

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/negotiate/folder"
)

const errOtherNamespace = restriction("the connection was dialed in another network namespace than the process's")

// A route is what a dialer keeps to make later paths. One attempt uses it at a time.
type route struct {
	host      *Host
	transport Transport
	cfg       stack.Config
	timeout   time.Duration
	netns     uint64
	// folder is the shared one, if the listener is in another network namespace.
	folder string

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
		netns: a.netns, pinned: !isWildcard(a.local),
	}
	if r.first.remote = a.addrOn(transport, a.dst).Addr(); r.first.remote == a.dst.Addr() {
		r.first.local = addrPortOf(a.tcp.LocalAddr()).Addr()
	}
	if a.stream != nil {
		r.first = pairOf(a.stream)
	}
	if a.knocks != nil {
		r.folder, r.first.local = a.ShmDir, folder.DialerAddr(addrPortOf(a.tcp.LocalAddr()).Addr())
	}
	r.learn(g)
	return r
}

func (r *route) learn(g *greeting) {
	if r.folder != "" {
		r.first.remote, r.cfg.Path.Venue = g.folderDoor.Addr(), folder.Entrance{Path: r.folder, Door: g.folderDoor}
	}
	if r.secret, r.door = g.secret, g.door; !r.first.remote.IsLoopback() {
		r.remotes = slices.DeleteFunc(g.addrs, func(addr netip.Addr) bool { return addr.Is4() != r.first.remote.Is4() })
	}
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

// findPath makes one attempt at a path, or says how long to wait for a pair to
// try. With neither a pair nor a wait nor an error, current is as good as any.
func (r *route) findPath(ctx context.Context, conn *anchor.Conn, current pair, busy bool) (joined pair, wait time.Duration, err error) {
	if r.netns != processNamespace() && r.folder == "" {
		return pair{}, 0, errOtherNamespace
	}
	joins := r.host.pairs.joinsTo(r.first.remote)
	select {
	case joins <- struct{}{}:
		defer func() { <-joins }()
	case <-ctx.Done():
		return pair{}, 0, ctx.Err()
	}
	if r.serial++; r.transport == SHM {
		s, err := r.dialLink(ctx, busy)
		if err != nil {
			return pair{}, 0, err
		}
		return r.first, 0, r.attach(ctx, conn, s)
	}
	wanted := conn.NeedsPath
	if current != (pair{}) {
		wanted = conn.HasAnchor // without one it would not outlive the change
	}
	winner, wait, err := r.race(ctx, current, busy, wanted)
	if winner.stream == nil {
		return pair{}, wait, err
	}
	defer r.host.pairs.release(winner.choice)
	joined = pairOf(winner.stream) // before the connection renames it
	err = r.attach(ctx, conn, winner.stream)
	switch _, faulty := errors.AsType[*faultError](err); {
	case ctx.Err() != nil || err != nil && !blamesPair(err):
	case err == nil || faulty:
		r.host.pairs.noteCheck(winner.pair, err, time.Now())
		r.host.pairs.noteCheck(joined, err, time.Now())
	default:
		r.host.pairs.noteFailure(winner.pair, winner.began)
	}
	return joined, 0, err
}

// blamesPair reports whether an attempt on RDMA that failed so is held against its pair of ports.
func blamesPair(err error) bool {
	return !lacksRoom(err) && !errors.Is(err, wire.RefusedJoin) && !errors.Is(err, anchor.ErrNotAttached)
}

// lacksRoom reports whether either end is out of queue pairs or memory.
func lacksRoom(err error) bool {
	return errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.ENOMEM) || errors.Is(err, wire.RefusedResources)
}

func (r *route) ticket(busy bool) []byte {
	t := ticket{id: r.secret.id, serial: r.serial}
	if busy {
		t.terms = termBusy
	}
	return t.encode(&r.secret)
}

// dial opens a stream to the door. makeRoom may be nil.
func (r *route) dial(ctx context.Context, over pair, ticket []byte, makeRoom func(context.Context) bool) (*stream.Stream, error) {
	return r.dialWith(ctx, over, stack.DialConfig{Tag: ticket, MakeRoom: makeRoom})
}

func (r *route) dialWith(ctx context.Context, over pair, cfg stack.DialConfig) (*stream.Stream, error) {
	fast, err := r.host.stack(r.transport)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	cfg.Config, cfg.Source, cfg.Preamble = r.cfg, netip.AddrPortFrom(over.local, 0), dialerPreamble
	return fast.Dial(ctx, netip.AddrPortFrom(over.remote, r.door), cfg)
}

// attach joins s to conn, or resets it.
func (r *route) attach(ctx context.Context, conn *anchor.Conn, s *stream.Stream) error {
	var asked terms
	if r.transport == RDMA && !r.host.pairs.proven(pairOf(s)) {
		asked = termCheck
	}
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	err := conn.Join(s, func() error { return join(ctx, s, r.transport, &r.secret, r.serial, asked) })
	if err != nil {
		s.Reset()
	}
	return err
}
