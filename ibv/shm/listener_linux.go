package shm

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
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
	// The listener holds a reference to each link, or a dial could pick one just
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
		rendezvousSlots: make(chan struct{}, maxInRendezvous),
		inRendezvous:    map[*socket]struct{}{},
		links:           map[*link]struct{}{},
	}
	ip := addr.Addr().Unmap()
	if err := ln.locate(ip); err != nil {
		return nil, err
	}
	spare, err := openSocket(unix.SOCK_DGRAM)
	if err == nil {
		err = ln.bind(ip.WithZone(""), addr.Port(), opts.IPv6Only)
	}
	if err != nil {
		closeAll(spare)
		ln.routes.Close()
		return nil, err
	}
	census.Opened(census.Listener)
	ln.workers.Go(func() { ln.serve(spare) })
	return ln, nil
}

// locate takes from the calling thread all that depends on its network namespace.
func (ln *listener) locate(ip netip.Addr) (err error) {
	if ln.zone, err = zoneOf(ip); err != nil {
		return err
	}
	if ip = ip.WithZone(""); !ip.IsUnspecified() {
		if err := checkBindable(ip, ln.zone); err != nil {
			return err
		}
	}
	if ln.ephemeral, err = readEphemeralPorts(); err != nil {
		return err
	}
	ln.place.namespace = currentNamespace()
	ln.routes, err = routes.Open()
	return limit.ExplainDescriptors(err)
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

// serve meets dialers. When descriptors run out it gives up the spare one, so
// that it can still accept a dialer and tell it why.
func (ln *listener) serve(spare int) {
	defer func() { closeAll(spare) }()
	for {
		s, err := ln.binding.socket.accept()
		switch {
		case err == nil:
			if spare < 0 {
				spare, _ = openSocket(unix.SOCK_DGRAM)
			}
			ln.admitDialer(s)
		case outOfDescriptors(err) && spare >= 0:
			closeAll(spare)
			spare = -1
		case errors.Is(err, os.ErrDeadlineExceeded): // from Close
			return
		default:
			sleepThread(acceptRetryDelay)
		}
	}
}

func (ln *listener) admitDialer(s *socket) {
	l := newLink(ln.provider, s, ln.place)
	l.listener = ln
	err := ln.provider.admit(s)
	if err == nil {
		err = ln.beginRendezvous(l)
	}
	if err != nil {
		s.refuse(err)
		l.releaseResources()
	}
}

// beginRendezvous takes over l, unless it fails.
func (ln *listener) beginRendezvous(l *link) error {
	ln.crowded.Store(len(ln.rendezvousSlots) == cap(ln.rendezvousSlots))
	ln.rendezvousSlots <- struct{}{}
	ln.crowded.Store(false)

	ln.mu.Lock()
	defer ln.mu.Unlock()
	switch {
	case ln.closed:
		<-ln.rendezvousSlots
		return net.ErrClosed // end of file says that nobody listens
	case len(ln.links)+len(ln.inRendezvous) >= maxLinks:
		<-ln.rendezvousSlots
		return links.Reached(unix.ENOMEM)
	}
	ln.inRendezvous[l.socket] = struct{}{}
	ln.workers.Go(func() { ln.runRendezvous(l) })
	return nil
}

func (ln *listener) runRendezvous(l *link) {
	err := l.meetDialer()
	if err != nil {
		// A dialer that was already welcomed finds this where it watches for death.
		l.socket.refuse(err)
	}

	ln.mu.Lock()
	defer ln.mu.Unlock()
	delete(ln.inRendezvous, l.socket)
	<-ln.rendezvousSlots
	if err != nil || ln.closed {
		l.releaseResources()
		return
	}
	ln.links[l] = struct{}{}
	l.start()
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

// serves says whether a request's addresses could have come from an honest dial.
func (ln *listener) serves(r route) bool {
	names, target := candidates(r.target), r.target.Addr()
	if !slices.Contains(names[:], ln.place.name) || r.source.Is4() != target.Is4() {
		return false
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
			l.own.listening.Store(0)
		}
		for s := range ln.inRendezvous {
			s.shutdown()
		}
		ln.mu.Unlock()

		ln.binding.socket.stopReading()
		ln.workers.Wait()
		ln.binding.close()
		ln.routes.Close()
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
