package rsock

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/rsock/credits"
)

// A device is what a stack's connections on one ibv.Device share.
type device struct {
	stack  *Stack
	dev    ibv.Device
	attr   ibv.DeviceAttr
	size   sizing
	memory *memoryBudget
	// gone is closed when everything has been given back.
	gone chan struct{}

	// Guarded by stack.mu.
	users     int
	retiring  bool
	idleSince time.Time
	linger    *time.Timer

	// open runs once, and sets the rest of this group.
	open        func() error
	pd          ibv.PD
	unsubscribe func()
	// doorbells is the page charged for the queues' doorbells to begin in.
	doorbells int
	shared    *sharedQueue // nil where each QP has its own receive queue

	receives pool
	sends    sendPool
	// slabs are for short messages, where the device has no inline room.
	slabs   pool
	sweeper sweeper
	counts  deviceCounters
	// connCount is len(conns), for the receive path.
	connCount atomic.Int32
	// held counts buffers kept for Read, where there is no SRQ.
	held atomic.Int32

	mu        sync.Mutex
	failure   error
	pollers   []*poller
	conns     map[*stream]struct{}
	portsDown map[int]bool
	// stalled counts, by host, the closed connections that Close waited for in vain.
	stalled map[netip.Addr]int
	ended   Counters // of connections that are gone
}

func newDevice(s *Stack, dev ibv.Device) *device {
	dev.Retain()
	d := &device{
		stack: s, dev: dev, attr: dev.Attr(), memory: &s.pinned, gone: make(chan struct{}),
		conns: map[*stream]struct{}{}, portsDown: map[int]bool{}, stalled: map[netip.Addr]int{},
	}
	if !d.attr.PinsMemory {
		d.memory = new(memoryBudget)
		d.memory.setLimit(maxDefaultMemory)
	}
	d.size = sizeFor(d.attr, s.cfg, d.memory.limit)
	d.receives.device, d.receives.bufferSize, d.receives.access = d, d.size.segment, ibv.AccessLocalWrite
	d.sends.device, d.sends.bufferSize = d, d.size.segment
	d.slabs.device, d.slabs.bufferSize = d, shortSlab
	d.sweeper.device = d
	d.open = sync.OnceValue(d.allocate)
	return d
}

func (d *device) network() string { return d.stack.cfg.Network }

// allocate takes the least that lets every connection make progress.
func (d *device) allocate() error {
	if d.size.shallow.depth < minSendDepth || d.size.credits < credits.Min {
		return fmt.Errorf("device %s has queues too short for a stream", d.attr.Name)
	}
	if err := d.memory.pin(d.size.page); err != nil {
		return err
	}
	d.doorbells = d.size.page
	d.unsubscribe = d.dev.Subscribe(d.onEvent)
	pd, err := d.dev.AllocPD()
	if err != nil {
		return err
	}
	d.pd = pd
	if d.size.srqDepth > 0 {
		d.shared = &sharedQueue{device: d}
		if err := d.shared.open(); err != nil {
			return err
		}
	}
	if d.attr.CopiesOnPost {
		return nil
	}
	return d.sends.open()
}

// close runs once, after the last user has left. Errors are dropped: a removed
// device reports them for objects that it frees all the same.
func (d *device) close() {
	d.sweeper.stop()
	if d.unsubscribe != nil {
		d.unsubscribe()
	}
	for _, p := range d.pollers {
		p.close()
	}
	if d.shared != nil {
		d.shared.close()
	}
	d.sends.close()
	d.receives.close()
	d.slabs.close()
	d.memory.give(d.doorbells)
	if d.pd != nil {
		_ = d.pd.Close()
	}
	d.stack.forget(d)
	d.dev.Release()
	close(d.gone)
}

// onEvent hears the device and its shared queues.
func (d *device) onEvent(e ibv.Event) {
	switch e.Type {
	case ibv.EventSRQLimit:
		d.counts.srqLimits.Add(1)
		d.shared.ranLow.Store(true)
	case ibv.EventPortUp, ibv.EventPortDown:
		d.mu.Lock()
		d.portsDown[e.Port] = e.Type == ibv.EventPortDown
		d.mu.Unlock()
		if e.Type == ibv.EventPortDown {
			go d.probePort(e.Port)
		}
	default:
		go d.fail(d.recordFailure(d.explain(e)))
	}
}

// explain turns an event into the error that ends a connection.
func (d *device) explain(e ibv.Event) error {
	if e.Type == ibv.EventDeviceRemoved && d.attr.NoticesPeerDeath {
		// Such a device stands for the peer, and goes when the peer does.
		e.Type = ibv.EventDisconnected
	}
	return &ibv.EventError{Event: e}
}

// probePort has even idle connections find out whether the port comes back
// within their retries.
func (d *device) probePort(port int) {
	for _, c := range d.connections() {
		if c.port == port {
			c.mu.Lock()
			c.probe()
			c.mu.Unlock()
		}
	}
}

// blame replaces a connection's cause by what the device knows to lie behind it.
func (d *device) blame(cause error, port int) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, failedRequest := cause.(*ibv.StatusError) //nolint:errorlint // as in vague
	switch {
	case d.failure != nil && (failedRequest || vague(cause)):
		return d.failure
	case d.portsDown[port] && failedRequest:
		return &ibv.EventError{Event: ibv.Event{Type: ibv.EventPortDown, Port: port, Cause: cause}}
	}
	return cause
}

// fail ends every connection. The next one starts on a device opened afresh.
func (d *device) fail(cause error) {
	d.stack.mu.Lock()
	d.stack.retireLocked(d)
	d.stack.mu.Unlock()

	cause = d.recordFailure(cause)
	for _, c := range d.connections() {
		c.abort(cause)
	}
}

// recordFailure keeps the first cause, and returns it.
func (d *device) recordFailure(cause error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure == nil {
		d.failure = cause
	}
	return d.failure
}

func (d *device) connections() []*stream {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.conns))
}

func (d *device) countStalled(host netip.Addr, n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stalled[host] += n; d.stalled[host] == 0 {
		delete(d.stalled, host)
	}
}

func (d *device) hasStalled(host netip.Addr) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.stalled[host] > 0
}
