//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

const (
	// kernelBacklog covers only requests that the loop has not fetched. Past it
	// they are dropped in silence, so the real limit is kept here.
	kernelBacklog = 1024

	maxRebindInterval = 32 * time.Second
	// intervalsPerDeviceCheck is how many times rebindInterval passes between checks for
	// a new device.
	intervalsPerDeviceCheck = 4
	// bindsPerInterval is about how many vain binds one rebindInterval may hold.
	bindsPerInterval = 128
)

// rebindInterval is the least time between two attempts to bind what is not
// served. An address reaches its device some time after it appears, so attempts
// go on after a change, ever further apart, up to maxRebindInterval.
var rebindInterval = 250 * time.Millisecond

// A listener's requests pass from the channel's loop through arrived to serve,
// which does what may block, and through admitted to Accept.
type listener struct {
	addr netip.AddrPort
	opts ibv.ListenOptions
	// bindings belong to followHost.
	bindings bindings
	// watch is nil for a single address where a sandbox forbids netlink.
	watch                 *addressWatch
	serveWakeups, changes chan struct{}
	closing               chan struct{}
	close                 sync.Once
	running               sync.WaitGroup

	mu       sync.Mutex
	changed  sync.Cond
	arrived  []cmEvent
	admitted []*endpoint
	// waiting counts both queues and the request between them.
	waiting int
	closed  bool
}

// Listen implements [ibv.Provider].
func (*Provider) Listen(addr netip.AddrPort, opts ibv.ListenOptions) (ibv.Listener, error) {
	if err := check.Listen(addr, opts); err != nil {
		return nil, err
	}
	if err := prepareLibraries(thisHost.checkCM); err != nil {
		return nil, err
	}
	if ip := addr.Addr().WithZone(""); ip.IsUnspecified() {
		addr = withIP(addr, ip)
	}
	opts.Backlog = cmp.Or(opts.Backlog, check.DefaultBacklog)
	l := &listener{opts: opts, serveWakeups: make(chan struct{}, 1), changes: make(chan struct{}, 1), closing: make(chan struct{})}
	l.changed.L = &l.mu
	onChange := func() { signal(l.changes) }
	l.bindings = bindings{addr: unmapped(addr), opts: opts, onRequest: l.onRequest, onLoss: onChange}

	// Watching begins first, so that no change falls between.
	devices := thisHost.devices()
	var err error
	if l.watch, err = watchAddresses(onChange); err != nil && l.bindings.onEveryAddress() {
		return nil, fmt.Errorf("cannot follow the host's addresses: %w", err)
	}
	if err := l.bindings.open(); err != nil {
		l.watch.close()
		l.closeQueues()
		return nil, err
	}
	l.addr = l.bindings.addr
	census.Opened(census.Listener)
	l.running.Go(l.serve)
	l.running.Go(func() { l.followHost(devices) })
	return l, nil
}

// followHost keeps the bindings in step with the host's addresses and devices, and
// closes them in the end. No event tells of a new device, so it looks.
func (l *listener) followHost(devices []sysfsEntry) {
	defer l.bindings.close()
	if l.watch.join() != nil {
		<-l.closing // From another namespace it would bind the wrong addresses.
		return
	}
	deviceCheck := time.NewTicker(intervalsPerDeviceCheck * rebindInterval)
	defer deviceCheck.Stop()
	pause := rebindInterval
	retry := time.NewTimer(pause)
	defer retry.Stop()
	least := rebindInterval
	// soon says that retry is due within least, and must not be put off.
	for soon := true; ; {
		select {
		case <-l.closing:
			return
		case <-deviceCheck.C:
			if now := thisHost.devices(); !slices.Equal(now, devices) {
				devices = now
				signal(l.changes)
			}
		case <-l.changes:
			if pause = least; !soon {
				soon = true
				retry.Reset(pause)
			}
		case <-retry.C:
			unserved := len(l.bindings.refresh())
			soon, least = false, leastPause(unserved)
			// A bond's addresses move some time after its notice, so one look is too few.
			if pause = max(pause, least); unserved > 0 || pause < intervalsPerDeviceCheck*rebindInterval {
				retry.Reset(pause)
				pause = min(2*pause, maxRebindInterval)
			}
		}
	}
}

// leastPause bounds the binds a second on a host with thousands of addresses that
// no adapter has, such as a Kubernetes node's, whose links change all the time.
func leastPause(unserved int) time.Duration {
	return min(rebindInterval*time.Duration(1+unserved/bindsPerInterval), maxRebindInterval)
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (l *listener) wakeServe() { signal(l.serveWakeups) }

func (l *listener) onRequest(event cmEvent) {
	l.mu.Lock()
	refuse := l.closed || l.waiting >= l.opts.Backlog
	if !refuse {
		l.waiting++
		l.arrived = append(l.arrived, event)
	}
	l.mu.Unlock()
	if refuse {
		refuseLater(event.request)
	} else {
		l.wakeServe()
	}
}

func (l *listener) serve() {
	defer l.closeQueues()
	_ = l.watch.join() // From another namespace, requests to loopback are refused.
	for {
		select {
		case <-l.closing:
			return
		case <-l.serveWakeups:
			l.admitArrivals()
			l.dropAdmitted(func(e *endpoint) bool { return e.device.err() != nil })
		}
	}
}

func (l *listener) takeArrivals() []cmEvent {
	l.mu.Lock()
	defer l.mu.Unlock()
	arrived := l.arrived
	l.arrived = nil
	return arrived
}

func (l *listener) admitArrivals() {
	for _, event := range l.takeArrivals() {
		e := l.admit(event)
		l.mu.Lock()
		if e != nil {
			l.admitted = append(l.admitted, e)
			l.changed.Signal()
		} else {
			l.waiting--
		}
		l.mu.Unlock()
		if e == nil {
			event.request.refuse()
		}
	}
}

// admit returns nil for a request that this listener cannot or must not serve.
func (l *listener) admit(event cmEvent) *endpoint {
	id := event.request
	local, remote := fromSockaddr(&id.raw.Local), fromSockaddr(&id.raw.Remote)
	if id.raw.Verbs == nil || !local.IsValid() || !remote.IsValid() || !id.matchesPath(l.opts.Path) {
		return nil
	}
	if ip := l.addr.Addr(); ip.IsLoopback() {
		if own, err := readHostAddrs(); err != nil || !own.sent(id.raw) {
			return nil
		}
		local, remote = l.addr, withIP(remote, ipaddr.LoopbackLike(ip))
	} else if ipaddr.NeedsZone(local.Addr()) {
		own, _ := readHostAddrs() // Without them the addresses lack only a zone.
		zone := cmp.Or(ip.Zone(), own.find(local.Addr()).Zone())
		local, remote = zoned(local, zone), zoned(remote, zone)
	}
	if id.setPathOptions(l.opts.Path) != nil {
		return nil
	}
	e, err := newEndpoint(id, stageRequested, l.opts.Path, l.wakeServe)
	if err != nil {
		return nil
	}
	e.request, e.local, e.remote = event, netip.AddrPortFrom(local.Addr(), l.addr.Port()), remote
	return e
}

// dropAdmitted rejects waiting requests, each of which holds its device open.
func (l *listener) dropAdmitted(unwanted func(*endpoint) bool) {
	var dropped []*endpoint
	l.mu.Lock()
	l.admitted = slices.DeleteFunc(l.admitted, func(e *endpoint) bool {
		drop := unwanted(e)
		if drop {
			dropped = append(dropped, e)
		}
		return drop
	})
	l.waiting -= len(dropped)
	l.mu.Unlock()
	for _, e := range dropped {
		_ = e.Close()
	}
}

// markClosed turns new requests away, and ends Accept.
func (l *listener) markClosed() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.changed.Broadcast()
}

func (l *listener) closeQueues() {
	l.markClosed()
	for _, event := range l.takeArrivals() {
		event.request.refuse()
	}
	l.dropAdmitted(func(*endpoint) bool { return true })
}

func (l *listener) Accept() (ibv.Endpoint, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.admitted) == 0 && !l.closed {
		l.changed.Wait()
	}
	if l.closed {
		return nil, net.ErrClosed
	}
	e := l.admitted[0]
	l.admitted[0] = nil
	l.admitted = l.admitted[1:]
	l.waiting--
	return e, nil
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) Close() error {
	l.close.Do(func() {
		l.markClosed()
		close(l.closing)
		l.running.Wait()
		l.watch.close()
		census.Closed(census.Listener)
	})
	return nil
}
