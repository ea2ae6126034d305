package rsock

import (
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// coresPerCQ is how many cores make another completion queue worth its memory.
const coresPerCQ = 4

// A device is what a stack's connections on one ibv.Device share.
type device struct {
	stack  *Stack
	dev    ibv.Device
	attr   ibv.DeviceAttr
	size   sizing
	memory *budget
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
	shared      *sharedQueue // nil where each QP has its own receive queue

	receives pool
	sends    sendPool
	sweeper  sweeper
	counts   deviceCounters
	// connCount is len(conns), for the receive path.
	connCount atomic.Int32
	// held counts buffers kept for Read, where there is no SRQ.
	held atomic.Int32

	mu        sync.Mutex
	failure   error
	pollers   []*poller
	conns     map[*stream]struct{}
	portsDown map[int]bool
	ended     Counters // of connections that are gone
}

func newDevice(s *Stack, dev ibv.Device) *device {
	dev.Retain()
	d := &device{
		stack: s, dev: dev, attr: dev.Attr(), memory: &s.pinned, gone: make(chan struct{}),
		conns: map[*stream]struct{}{}, portsDown: map[int]bool{},
	}
	if !d.attr.PinsMemory {
		d.memory = &budget{limit: maxDefaultMemory}
	}
	d.size = sizeFor(d.attr, s.cfg, d.memory.limit)
	d.receives.device, d.receives.access = d, ibv.AccessLocalWrite
	d.sends.device = d
	d.sweeper.device = d
	d.open = sync.OnceValue(d.allocate)
	return d
}

func (d *device) network() string { return d.stack.cfg.Network }

// allocate takes the least that lets every connection make progress.
func (d *device) allocate() error {
	if d.size.sendDepth < minSendDepth || d.size.credits < credits.Min {
		return fmt.Errorf("device %s has queues too short for a stream", d.attr.Name)
	}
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

// A reservation is what a connection holds of its device from start to end.
type reservation struct {
	// credits is what it offers, and recvDepth the same where it has its own
	// receive queue.
	credits, recvDepth int
	ringBytes          int
	cqEntries          int
}

// admit reserves c's rings and completion entries, and picks its poller.
func (d *device) admit(c *stream) error {
	r := reservation{credits: d.size.credits}
	if d.shared == nil {
		// Each connection takes a small part of what is left, so many fit.
		left := (d.memory.limit - d.memory.used.Load()) / int64(d.size.segment)
		r.credits = max(int(min(left/32, int64(r.credits))), credits.Min)
		r.recvDepth = r.credits
	}
	r.cqEntries = d.size.sendDepth + r.recvDepth
	if d.attr.PinsMemory {
		r.ringBytes = d.size.qpBytes(r.recvDepth)
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure != nil {
		return d.failure
	}
	if len(d.conns) >= d.attr.MaxQP {
		limit := fmt.Sprintf("queue pairs (%s has %d)", d.attr.Name, d.attr.MaxQP)
		return &LimitError{Limit: limit, Remedy: "close connections, or raise the driver's max_qp"}
	}
	if err := d.memory.pin(r.ringBytes); err != nil {
		return err
	}
	p, err := d.pollerFor(r.cqEntries)
	if err != nil {
		d.memory.give(r.ringBytes)
		return err
	}
	p.free -= r.cqEntries
	c.poller, c.reserved = p, r
	d.conns[c] = struct{}{}
	d.connCount.Add(1)
	return nil
}

// pollerFor returns the emptiest poller, or a new one if that is full or if
// another core could work beside it.
func (d *device) pollerFor(entries int) (*poller, error) {
	var best *poller
	for _, p := range d.pollers {
		if p.free >= entries && (best == nil || p.free > best.free) {
			best = p
		}
	}
	spread := min(d.attr.CompletionVectors, runtime.GOMAXPROCS(0)/coresPerCQ, len(d.conns)+1)
	if best != nil && (len(d.pollers) >= spread || d.memory.limit < tightMemory) {
		return best, nil
	}
	p, err := d.addPoller(entries)
	if err != nil && best != nil {
		return best, nil
	}
	return p, err
}

func (d *device) addPoller(entries int) (*poller, error) {
	// Every receive of the SRQ could complete on any one CQ.
	free := d.size.cqEntries - d.size.maxSRQDepth
	if len(d.pollers) >= d.attr.MaxCQ || free < entries {
		return nil, &LimitError{Limit: "completion queue entries on " + d.attr.Name, Remedy: "close connections"}
	}
	p, err := newPoller(d, len(d.pollers)%max(d.attr.CompletionVectors, 1))
	if err != nil {
		return nil, err
	}
	p.free = free
	d.pollers = append(d.pollers, p)
	return p, nil
}

// dismiss undoes admit, and keeps the connection's counts.
func (d *device) dismiss(c *stream, counts Counters) {
	d.mu.Lock()
	defer d.mu.Unlock()
	c.poller.free += c.reserved.cqEntries
	d.memory.give(c.reserved.ringBytes)
	d.ended.add(counts)
	delete(d.conns, c)
	d.connCount.Add(-1)
}

// pinRing charges the budget for a queue that connections share, and returns
// what to give back.
func (d *device) pinRing(entries, entrySize int) (int, error) {
	if !d.attr.PinsMemory {
		return 0, nil
	}
	size := ringBytes(entries, entrySize)
	if err := d.memory.pin(size); err != nil {
		return 0, err
	}
	return size, nil
}

func (d *device) createQP(c *stream) (ibv.QP, error) {
	cfg := ibv.QPConfig{
		CQ: c.poller.cq, SendDepth: d.size.sendDepth, RecvDepth: c.reserved.recvDepth,
		MaxSGE: 2, Inline: d.size.inline, OnEvent: c.onEvent,
	}
	if d.shared != nil {
		cfg.SRQ = d.shared.srq
	}
	qp, err := c.endpoint.CreateQP(d.pd, cfg)
	if err == nil && qp.MaxInline() <= wire.HeaderSize {
		_ = qp.Close()
		return nil, fmt.Errorf("device %s cannot send a %d-byte header inline", d.attr.Name, wire.HeaderSize)
	}
	return qp, err
}
