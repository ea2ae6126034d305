package shm

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/internal/leaf/census"
	"github.com/rsock-go/rnet/internal/leaf/routes"
)

const (
	maxBacklog       = 1 << 16
	maxInRendezvous  = 256
	acceptRetryDelay = 10 * time.Millisecond
)

type listener struct {
	provider *Provider
	addr     netip.AddrPort
	place    place
	site     *site
	optional *ibv.Optional // or nil
	// zone is the interface of a link-local addr.
	zone      uint32
	binding   *binding
	routes    *routes.Table
	ephemeral *ephemeralPorts
	requests  chan *endpoint
	closing   sync.Once
	workers   sync.WaitGroup

	// rendezvousSlots has an entry for each unfinished rendezvous. While a dialer waits for
	// one, crowded cuts short those that have stalled.
	rendezvousSlots chan struct{}
	crowded         atomic.Bool

	mu           sync.Mutex
	closed       bool
	inRendezvous map[*socket]struct{}
	// The listener holds a reference to each link that it has joined, or a dial could pick one just
	// as this end let go of it.
	links map[*link]struct{}
}

// Listen takes the abstract socket name for addr. Ports are a space of their
// own, apart from TCP's.
func (p *Provider) Listen(addr netip.AddrPort, opts ibv.ListenOptions) (ibv.Listener, error) {
	if err := check.Listen(addr, opts); err != nil {
		return nil, err
	}
	ln := &listener{
		provider:        p,
		requests:        make(chan *endpoint, min(cmp.Or(opts.Backlog, check.DefaultBacklog), maxBacklog)),
		rendezvousSlots: make(chan struct{}, rendezvousSlots(opts.Optional)),
		optional:        opts.Optional,
		inRendezvous:    map[*socket]struct{}{},
		links:           map[*link]struct{}{},
	}
	ip, ns := addr.Addr().Unmap(), currentNamespace()
	bind := func() error { return ln.bind(ip.WithZone(""), addr.Port(), opts.IPv6Only) }
	if venue := opts.Path.Venue; venue != nil {
		ip, ns, bind = netip.IPv6Unspecified(), venueNamespace, func() error { return ln.takeVenue(addr, venue) }
	}
	if err := ln.locate(ip); err != nil {
		return nil, err
	}
	if err := ln.share(ns); err != nil {
		return nil, err
	}
	if err := bind(); err != nil {
		ln.unshare()
		return nil, err
	}
	census.Opened(census.Listener)
	ln.workers.Go(ln.serve)
	return ln, nil
}

// locate checks ip against the network namespace of the calling thread.
func (ln *listener) locate(ip netip.Addr) (err error) {
	if ln.zone, err = zoneOf(ip); err != nil {
		return err
	}
	if ip = ip.WithZone(""); !ip.IsUnspecified() {
		if err := checkBindable(ip, ln.zone); err != nil {
			return err
		}
	}
	ln.ephemeral, err = readEphemeralPorts()
	return err
}

// share takes what the listener has in common with others, until unshare.
func (ln *listener) share(ns namespace) (err error) {
	if ln.site, err = ln.provider.sites.enter(ns); err != nil {
		return err
	}
	ln.place.namespace = ln.site.namespace
	if ln.routes, err = routes.Share(); err != nil {
		err = limit.ExplainDescriptors(err)
	} else {
		err = ln.provider.spare.addUser()
	}
	if err != nil {
		ln.routes.Close()
		ln.site.leave()
	}
	return err
}

func (ln *listener) unshare() {
	ln.provider.spare.removeUser()
	ln.routes.Close()
	ln.site.leave()
}

// bind takes the port, or for port 0 a free ephemeral one.
func (ln *listener) bind(ip netip.Addr, port uint16, ipv6Only bool) (err error) {
	if port != 0 {
		ln.place.name = listenerName(netip.AddrPortFrom(ip, port), ipv6Only)
		if ln.binding, err = bind(ln.place.name); err == nil {
			ln.addr = netip.AddrPortFrom(ln.binding.socket.withZone(ip, ln.zone), port)
		}
		return err
	}
	var tried portSet
	for tried.add(0); ; tried.add(port) {
		var ok bool
		if port, ok = ln.ephemeral.pick(ln.ephemeral.span, &tried); !ok {
			return systemError("bind", unix.EADDRINUSE)
		}
		if err = ln.bind(ip, port, ipv6Only); !errors.Is(err, unix.EADDRINUSE) {
			return err
		}
	}
}

// serve meets dialers.
func (ln *listener) serve() {
	for {
		s, err := ln.binding.socket.accept()
		switch {
		case err == nil:
			ln.admitDialer(s)
			ln.provider.spare.regain() // if the dialer was turned away, from its descriptor
		case errors.Is(err, os.ErrDeadlineExceeded): // from Close
			return
		case !outOfDescriptors(err) || !ln.provider.spare.giveUp():
			sleepThread(acceptRetryDelay)
		}
	}
}

func (ln *listener) admitDialer(s *socket) {
	err := ln.provider.admit(s)
	if err == nil {
		err = ln.beginRendezvous(s)
	}
	if err != nil {
		ln.refuse(s, err)
		s.close()
	}
}

// beginRendezvous takes over s, unless it fails.
func (ln *listener) beginRendezvous(s *socket) error {
	ln.crowded.Store(len(ln.rendezvousSlots) == cap(ln.rendezvousSlots))
	ln.rendezvousSlots <- struct{}{}
	ln.crowded.Store(false)

	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.closed {
		<-ln.rendezvousSlots
		return net.ErrClosed // end of file says that nobody listens
	}
	ln.inRendezvous[s] = struct{}{}
	ln.workers.Go(func() { ln.runRendezvous(s) })
	return nil
}

func (ln *listener) runRendezvous(s *socket) {
	defer ln.provider.spare.regain()
	l, err := ln.meet(s)
	if err != nil {
		ln.refuse(s, err)
	}
	switch started := ln.endRendezvous(s, l, err); {
	case started:
		ln.site.publish(l)
		_ = s.tell(l.listener.key.name)
	case l != nil:
		l.listener.forget(l)
		l.releaseResources()
	default:
		s.close()
	}
}

// meet returns the link that has taken over s, if there is one, even after an error.
func (ln *listener) meet(s *socket) (*link, error) {
	if s.need = needOf(ln.optional); s.need != essential {
		defer ln.provider.holdings.addCaller(s, ln)()
	}
	if joined, err := ln.introduce(s); joined || err != nil {
		return nil, err
	}
	end, err := ln.site.newListeningEnd(s)
	if err != nil {
		return nil, err
	}
	l := newLink(ln.provider, s, ln.place)
	l.listener = end
	if err := l.admitLink(ln.optional, s.peerNeed); err != nil {
		return l, err
	}
	return l, l.meetDialer(ln)
}

// endRendezvous starts the link that a rendezvous has made, if any.
func (ln *listener) endRendezvous(s *socket, made *link, err error) (started bool) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	delete(ln.inRendezvous, s)
	<-ln.rendezvousSlots
	if made == nil || err != nil || ln.closed {
		return false
	}
	made.listener.add(ln)
	ln.links[made] = struct{}{}
	made.start()
	return true
}

// join has the listener take the requests of a link that another has made.
func (ln *listener) join(l *link) bool {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if _, held := ln.links[l]; held {
		return true
	}
	if ln.closed || !l.tryRetain() {
		return false
	}
	if !l.listener.add(ln) {
		l.Release()
		return false
	}
	ln.links[l] = struct{}{}
	return true
}

// forget drops a link that has ended.
func (ln *listener) forget(l *link) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if _, ok := ln.links[l]; ok {
		delete(ln.links, l)
		l.Release()
	}
}

// serves says whether a request to its name could have come from an honest dial.
func (ln *listener) serves(r route) bool {
	target := r.target.Addr()
	if r.source.Is4() != target.Is4() {
		return false
	}
	if ln.place.namespace == venueNamespace {
		return true
	}
	if ln.zone != 0 && r.zone != 0 && r.zone != ln.zone {
		return false
	}
	// The listener's own address was checked when it was bound.
	local := func(addr netip.Addr) bool {
		return addr == ln.place.addr && !ln.place.wildcard() || ln.isLocal(addr, r.zone)
	}
	return local(target) && (r.source == target || local(r.source))
}

// enqueue hands a request to Accept, with a reference to its link, if there is room.
func (ln *listener) enqueue(e *endpoint) (why verdict, taken bool) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if _, held := ln.links[e.link]; !held {
		return 0, false
	}
	if len(ln.requests) == cap(ln.requests) {
		return refusedBacklog, false
	}
	e.link.Retain()
	census.Opened(census.Endpoint)
	ln.requests <- e
	return 0, true
}

func (ln *listener) Accept() (ibv.Endpoint, error) {
	if e, ok := <-ln.requests; ok {
		return e, nil
	}
	return nil, net.ErrClosed
}

func (ln *listener) Addr() netip.AddrPort { return ln.addr }

func (ln *listener) Close() error {
	ln.closing.Do(func() {
		ln.mu.Lock()
		ln.closed = true
		links := ln.links
		ln.links = nil
		// Dialers stop choosing these links before the name can pass to another.
		for l := range links {
			l.listener.remove(ln)
			l.own.closedListeners.Add(1)
		}
		for s := range ln.inRendezvous {
			s.shutdown()
		}
		ln.mu.Unlock()

		ln.binding.socket.stopReading()
		ln.workers.Wait()
		ln.binding.close()
		ln.unshare()
		close(ln.requests)
		for e := range ln.requests {
			_ = e.Close()
		}
		for l := range links {
			l.Release()
		}
		census.Closed(census.Listener)
	})
	return nil
}
