package ibvtest

import (
	"container/list"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

// An adapter is the hardware, which outlives each opening of it.
type adapter struct {
	host   *Host
	name   string
	ports  []*port
	iWARP  bool
	absent bool
	device *device // nil while nobody has it open
}

type port struct {
	adapter *adapter
	addr    netip.Addr
	num     int
	lid     uint16
	down    bool
	silent  bool
	// maxPayload is the largest request that passes, or 0 for any.
	maxPayload int
}

// active reports whether the port's own host sees it as usable.
func (p *port) active() bool { return !p.down && !p.adapter.absent }

// resolves reports whether a route to or from the port can be found.
func (p *port) resolves() bool { return p.active() && !p.adapter.host.vanished }

// carries reports whether packets pass the port.
func (p *port) carries() bool { return p.resolves() && !p.silent }

func (p *port) fits(r *request) bool { return p.maxPayload == 0 || r.size <= p.maxPayload }

func (p *port) on(path ibv.Path) bool {
	return (path.Device == "" || path.Device == p.adapter.name) && (path.Port == 0 || path.Port == p.num)
}

// firstQPNum leaves out the numbers of the management QPs.
const firstQPNum = 2

type device struct {
	f       *Fabric
	host    *Host
	adapter *adapter
	refs    int
	dead    bool

	pds         int
	cqs         []*cq
	srqs        []*srq
	qps         []*qp // by number, less firstQPNum
	freeQPs     []int // the gaps in qps, the newest last
	doorbells   []*doorbellPage
	endpoints   list.List
	subscribers []*func(ibv.Event)
	eventLine   fifo[func()]
}

var _ ibv.PortTables = (*device)(nil)

func (a *adapter) retain() *device {
	if a.device == nil {
		a.device = &device{f: a.host.f, host: a.host, adapter: a}
		a.host.f.opened(census.Device)
	}
	a.device.refs++
	return a.device
}

// enter begins a fallible call on the device or on one of its objects.
func (d *device) enter(name string, closed bool) error {
	if closed || d.refs == 0 {
		return d.f.violation("%s after Close or the last Release", name)
	}
	if err := d.host.call(name); err != nil {
		return err
	}
	if d.dead {
		return fmt.Errorf("ibvtest: %s on a device that is gone: %w", name, syscall.EIO)
	}
	return nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("ibvtest: %s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

func (d *device) Attr() ibv.DeviceAttr {
	cfg := &d.f.cfg
	attr := ibv.DeviceAttr{
		Name:              d.adapter.name,
		Ports:             len(d.adapter.ports),
		CompletionVectors: cfg.Vectors,
		MaxQP:             cfg.MaxQP,
		MaxCQ:             1 << 24,
		MaxCQEntries:      cfg.MaxCQEntries,
		MaxSendDepth:      maxQueueDepth,
		MaxRecvDepth:      maxQueueDepth,
		MaxSRQDepth:       cfg.maxSRQDepth(),
		MaxSGE:            cfg.MaxSGE,
		MaxReadSGE:        d.maxReadSGE(),
		MaxResponderDepth: maxReadDepth,
		MaxInitiatorDepth: maxReadDepth,
		RetriesRNR:        !d.adapter.iWARP,
		CompletesEarly:    d.adapter.iWARP,
		HidesFailures:     d.adapter.iWARP,
		DisconnectFlushes: d.adapter.iWARP,
		PinsMemory:        cfg.Memlock > 0,
		PageSize:          cfg.PageSize,
		QPOverhead:        cfg.QPOverhead,
		OneSided:          true,
		Atomics:           !d.adapter.iWARP && !cfg.NoAtomics,
	}
	if d.adapter.iWARP {
		attr.DisconnectStatus = ibv.StatusLocalQPOperation
	}
	return attr
}

func (d *device) maxReadSGE() int {
	if d.adapter.iWARP {
		return 1
	}
	return d.f.cfg.MaxSGE
}

// queryEntry begins a query of one of a port's tables, which have one entry.
func (d *device) queryEntry(name string, num, index int) (*port, error) {
	if err := d.enter(name, false); err != nil {
		return nil, err
	}
	if num < 1 || num > len(d.adapter.ports) || index != 0 {
		return nil, invalid("%s: no port %d, or no entry %d", name, num, index)
	}
	return d.adapter.ports[num-1], nil
}

func (d *device) QueryPort(num int) (ibv.PortAttr, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	p, err := d.queryEntry("QueryPort", num, 0)
	if err != nil {
		return ibv.PortAttr{}, err
	}
	attr := ibv.PortAttr{Active: p.active(), LinkLayer: ibv.LinkInfiniBand, MTU: 4096, LID: p.lid, GIDs: 1, PKeys: 1}
	if d.adapter.iWARP {
		attr.LinkLayer, attr.LID = ibv.LinkEthernet, 0
	}
	return attr, nil
}

func (d *device) QueryGID(num, index int) (ibv.GID, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	p, err := d.queryEntry("QueryGID", num, index)
	if err != nil {
		return ibv.GID{}, err
	}
	return p.addr.As16(), nil
}

func (d *device) QueryPKey(num, index int) (uint16, error) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if _, err := d.queryEntry("QueryPKey", num, index); err != nil {
		return 0, err
	}
	return 0xffff, nil
}

func (d *device) Subscribe(handler func(ibv.Event)) (cancel func()) {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if d.refs == 0 {
		_ = d.f.violation("Subscribe after the last Release")
	}
	d.subscribers = append(d.subscribers, &handler)
	return func() {
		d.f.mu.Lock()
		defer d.f.mu.Unlock()
		d.subscribers = without(d.subscribers, &handler)
	}
}

func without[T comparable](items []T, item T) []T {
	return slices.DeleteFunc(items, func(other T) bool { return other == item })
}

func (d *device) publish(event ibv.Event) {
	d.f.inOrder(&d.eventLine, func() {
		for _, handler := range d.subscribers {
			d.host.emit(*handler, event)
		}
	})
}

// raise reports an event of one of the device's queues, unless that is closed
// before the event arrives.
func (d *device) raise(handler func(ibv.Event), closed *bool, kind ibv.EventType) {
	d.f.inOrder(&d.eventLine, func() {
		if !*closed {
			d.host.emit(handler, ibv.Event{Type: kind})
		}
	})
}

func (d *device) Retain() {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if d.refs == 0 {
		_ = d.f.violation("Retain after the last Release")
		return
	}
	d.refs++
}

func (d *device) Release() {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	if d.refs <= d.endpoints.Len() {
		_ = d.f.violation("Release of a device reference that the caller does not hold")
		return
	}
	d.release()
}

func (d *device) release() {
	if d.refs == 1 && d.pds+len(d.cqs) > 0 {
		_ = d.f.violation("last reference to a device dropped before its %d PDs and %d CQs are closed", d.pds, len(d.cqs))
		return
	}
	if d.refs--; d.refs > 0 {
		return
	}
	if d.adapter.device == d {
		d.adapter.device = nil
	}
	d.subscribers = nil
	d.f.closed(census.Device)
}

func (d *device) eachQP(yield func(*qp) bool) {
	for _, q := range d.qps {
		if q != nil && !yield(q) {
			return
		}
	}
}

func (d *device) eachEndpoint(yield func(*endpoint) bool) {
	for item := d.endpoints.Front(); item != nil; item = item.Next() {
		if e, ok := item.Value.(*endpoint); ok && !yield(e) {
			return
		}
	}
}
