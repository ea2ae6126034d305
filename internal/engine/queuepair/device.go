package queuepair

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/stats"
)

// A device is what the queue pairs on one ibv.Device share.
type device struct {
	devices *Devices
	dev     ibv.Device
	attr    ibv.DeviceAttr
	size    sizing.Sizes
	pinned  *buffers.Pinned
	pools   *buffers.Pools
	// gone is closed when everything has been given back.
	gone chan struct{}

	// Guarded by Devices.mu.
	users    int
	retiring bool
	linger   *time.Timer

	// open runs once, and sets the rest of this group.
	open        func() error
	pd          ibv.PD
	unsubscribe func()
	// doorbells is the page charged for the queues' doorbells to begin in.
	doorbells int

	// queuePairCount is len(queuePairs), without the lock.
	queuePairCount atomic.Int32
	srqLimits      atomic.Uint64
	failedRequests [32]atomic.Uint64 // by status

	mu         sync.Mutex
	failure    error
	cqs        []*completionQueue
	queuePairs map[*QueuePair]struct{}
	portsDown  map[int]bool
	// stalled counts, by their peer's host, the queue pairs so marked.
	stalled map[netip.Addr]int
	ended   stats.Counters // of queue pairs that are gone
}

func newDevice(devices *Devices, dev ibv.Device) *device {
	dev.Retain()
	d := &device{
		devices: devices, dev: dev, attr: dev.Attr(), pinned: devices.pinned, gone: make(chan struct{}),
		queuePairs: map[*QueuePair]struct{}{}, portsDown: map[int]bool{}, stalled: map[netip.Addr]int{},
	}
	if !d.attr.PinsMemory {
		d.pinned = buffers.NewPinned(buffers.MaxMemory)
	}
	d.size = sizing.For(d.attr, devices.options, d.pinned.Limit())
	d.pools = buffers.NewPools(&d.size, d.pinned, d.flushBatches)
	d.open = sync.OnceValue(d.allocate)
	return d
}

// allocate takes the least that lets every queue pair make progress.
func (d *device) allocate() error {
	if !d.size.Usable() {
		return fmt.Errorf("device %s has queues too short for a stream", d.attr.Name)
	}
	if err := d.pinned.Pin(d.size.Page); err != nil {
		return err
	}
	d.doorbells = d.size.Page
	d.unsubscribe = d.dev.Subscribe(d.onEvent)
	pd, err := d.dev.AllocPD()
	if err != nil {
		return err
	}
	d.pd = pd
	if err := d.pools.Open(pd, d.onEvent); err != nil || d.attr.CopiesOnPost {
		return err
	}
	return d.pools.Send.Reserve()
}

// close runs once, after the last user has left. Errors are dropped: a removed
// device reports them for objects that it frees all the same.
func (d *device) close() {
	if d.unsubscribe != nil {
		d.unsubscribe()
	}
	for _, cq := range d.cqs {
		cq.close()
	}
	d.pools.Close()
	d.pinned.Give(d.doorbells)
	if d.pd != nil {
		_ = d.pd.Close()
	}
	d.devices.forget(d)
	d.dev.Release()
	close(d.gone)
}

func (d *device) flushBatches() {
	d.mu.Lock()
	cqs := d.cqs
	d.mu.Unlock()
	for _, cq := range cqs {
		cq.Between(func() { d.pools.Flush(&cq.batch) })
	}
}

func (d *device) countQueuePairs() int { return int(d.queuePairCount.Load()) }

func (d *device) listQueuePairs() []*QueuePair {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.queuePairs))
}

// onEvent hears the device and its shared queues.
func (d *device) onEvent(e ibv.Event) {
	switch e.Type {
	case ibv.EventSRQLimit:
		d.srqLimits.Add(1)
	case ibv.EventPortUp, ibv.EventPortDown:
		d.mu.Lock()
		d.portsDown[e.Port] = e.Type == ibv.EventPortDown
		d.mu.Unlock()
		if e.Type == ibv.EventPortDown {
			go d.probePort(e.Port)
		}
	default:
		go d.fail(d.recordFailure(failure.OfEvent(&d.attr, e)))
	}
}

// probePort has even idle queue pairs find out whether the port comes back
// within their retries.
func (d *device) probePort(port int) {
	for _, q := range d.listQueuePairs() {
		if q.port == port {
			q.mu.Lock()
			q.Probe()
			q.owner.OnPortDown()
			q.mu.Unlock()
		}
	}
}

// fail ends every queue pair. The next one starts on a device opened afresh.
func (d *device) fail(cause error) {
	d.devices.retire(d)
	cause = d.recordFailure(cause)
	for _, q := range d.listQueuePairs() {
		q.abort(cause)
	}
}

// recordFailure keeps the first cause, and returns it.
func (d *device) recordFailure(cause error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failure = cmp.Or(d.failure, cause)
	return d.failure
}

// faults returns port if it is down or else zero, and the device's failure or nil.
func (d *device) faults(port int) (downPort int, deviceFailure error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.portsDown[port] {
		downPort = port
	}
	return downPort, d.failure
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

func (d *device) countFailure(status ibv.Status) {
	d.failedRequests[min(int(status), len(d.failedRequests)-1)].Add(1)
}

func (d *device) stats() *stats.Device {
	s := &stats.Device{
		FailedCompletions: map[string]uint64{}, SRQLimits: d.srqLimits.Load(),
		SendPool: d.pools.Send.Usage(), RecvPool: d.pools.Recv.Usage(),
	}
	for status := range d.failedRequests {
		if n := d.failedRequests[status].Load(); n > 0 {
			s.FailedCompletions[ibv.Status(status).String()] = n
		}
	}
	d.mu.Lock()
	s.Counters, s.Conns, s.CQs = d.ended, len(d.queuePairs), len(d.cqs)
	for _, cq := range d.cqs {
		s.Interrupts += cq.Interrupts()
	}
	live := slices.Collect(maps.Keys(d.queuePairs))
	d.mu.Unlock()
	for _, q := range live {
		q.mu.Lock()
		s.Add(q.Counts)
		q.mu.Unlock()
	}
	return s
}
