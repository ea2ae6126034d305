//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"math/bits"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/internal/leaf/census"
	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// A device is a verbs context of our own. The one that librdmacm offers cannot
// be closed when we are done, and is freed under its users when the adapter is
// replaced.
type device struct {
	context    *abi.Context
	attr       ibv.DeviceAttr
	traits     traits
	iWARP      bool
	sysfsEntry sysfsEntry
	async      pollfile.File
	refs       atomic.Int64
	// node is where the device's memory should lie, or nil for anywhere.
	node *nodeMask

	// dead is closed, after death is set, when the device fails or is removed.
	dead  chan struct{}
	death ibv.Event
	// expectsLastWQE says that a flushed QP will hear when it is done with its SRQ.
	expectsLastWQE atomic.Bool

	mu          sync.Mutex
	subscribers map[*func(ibv.Event)]struct{}
	queues      map[uintptr]func(event int32)
}

var _ ibv.PortTables = (*device)(nil)

// devices holds those that are open. An open context keeps its key from being
// freed, and the last reference is dropped under the lock.
var devices = struct {
	sync.Mutex
	open map[*abi.Device]*device
}{open: map[*abi.Device]*device{}}

func retainDevice(dev *abi.Device) (*device, error) {
	devices.Lock()
	defer devices.Unlock()
	if d := devices.open[dev]; d != nil && d.err() == nil {
		d.Retain()
		return d, nil
	}
	d, err := openDevice(dev)
	if err == nil {
		devices.open[dev] = d
	}
	return d, err
}

func openDevice(dev *abi.Device) (*device, error) {
	d := &device{
		iWARP:       dev.Transport == abi.IBV_TRANSPORT_IWARP,
		sysfsEntry:  sysfsEntryOf(dev),
		node:        nearNode(unix.ByteSliceToString(dev.Path[:])),
		dead:        make(chan struct{}),
		subscribers: map[*func(ibv.Event)]struct{}{},
		queues:      map[uintptr]func(int32){},
	}
	if d.sysfsEntry.gone() {
		return nil, &ibv.EventError{Event: ibv.Event{Type: ibv.EventDeviceRemoved}}
	}
	if err := errors.Join(thisHost.checkNode(unix.ByteSliceToString(dev.NodeName[:]), "ib_uverbs"), mapScratch()); err != nil {
		return nil, err
	}
	var err error
	if d.context, err = cmContexts.openOwn(dev); err != nil {
		return nil, unlessOutOfDescriptors(explainOpen(err))
	}
	if err = d.queryAttr(); err == nil {
		d.async, err = newPollFile(d.context.AsyncFD, "RDMA device events")
	}
	if err != nil {
		lib.closeDevice.call(addrOf(d.context))
		return nil, err
	}
	d.refs.Store(1)
	census.Opened(census.Device)
	go d.readEvents()
	d.sysfsEntry.watch(func() bool { return d.refs.Load() > 0 }, d.removed)
	return d, nil
}

func (d *device) queryAttr() error {
	var raw abi.DeviceAttr
	if err := lib.queryDevice.run(addrOf(d.context), uintptr(unsafe.Pointer(&raw))); err != nil {
		return err
	}
	// Older kernels give Soft-RoCE no vendor, but it names its network interface.
	_, noParent := os.Stat(unix.ByteSliceToString(d.context.Device.Path[:]) + "/parent")
	if raw.VendorID == 0 && noParent == nil {
		raw.VendorID = vendorRXE
	}
	d.traits = vendorTraits[raw.VendorID]
	d.expectsLastWQE.Store(d.traits.lastWQE == lastWQEAlways)
	d.attr = ibv.DeviceAttr{
		Name:              nameOf(d.context.Device),
		Ports:             int(raw.Ports),
		CompletionVectors: max(1, int(d.context.Vectors)),
		MaxQP:             int(raw.MaxQP),
		MaxCQ:             int(raw.MaxCQ),
		MaxCQEntries:      int(raw.MaxCQE),
		MaxSendDepth:      int(raw.MaxQPWR),
		MaxRecvDepth:      int(raw.MaxQPWR),
		MaxSGE:            min(int(raw.MaxSGE), scratchSGEs),
		MaxReadSGE:        max(1, min(int(raw.MaxReadSGE), int(raw.MaxSGE), scratchSGEs)),
		MaxResponderDepth: min(int(raw.MaxResponderDepth), maxDepth),
		MaxInitiatorDepth: min(int(raw.MaxInitiatorDepth), maxDepth),
		RetriesRNR:        !d.iWARP,
		CompletesEarly:    d.iWARP,
		HidesFailures:     d.iWARP,
		DisconnectFlushes: d.iWARP,
		PinsMemory:        true,
		QPOverhead:        d.traits.qpOverhead,
		Emulated:          raw.VendorID == vendorRXE || raw.VendorID == vendorSIW || noParent == nil,
		OneSided:          true,
		Atomics:           raw.AtomicCap != abi.IBV_ATOMIC_NONE,
	}
	if d.iWARP {
		d.attr.DisconnectStatus = ibv.StatusLocalQPOperation // as siw reports a broken TCP connection
	}
	if raw.MaxSRQ > 0 {
		d.attr.MaxSRQDepth = int(raw.MaxSRQWR)
	}
	return nil
}

func (d *device) Attr() ibv.DeviceAttr { return d.attr }

func (d *device) Retain() { d.refs.Add(1) }

func (d *device) Release() {
	devices.Lock()
	last := d.refs.Add(-1) == 0
	if last && devices.open[d.context.Device] == d {
		delete(devices.open, d.context.Device)
	}
	devices.Unlock()
	if last {
		_ = d.async.Close()
		lib.closeDevice.call(addrOf(d.context))
		census.Closed(census.Device)
	}
}

func (d *device) checkPort(port int) error { return check.Range("port", port, 1, d.attr.Ports) }

func (d *device) QueryPort(port int) (ibv.PortAttr, error) {
	if err := d.checkPort(port); err != nil {
		return ibv.PortAttr{}, err
	}
	var raw abi.PortAttr
	if err := lib.queryPort.run(addrOf(d.context), uintptr(port), uintptr(unsafe.Pointer(&raw))); err != nil {
		return ibv.PortAttr{}, err
	}
	attr := ibv.PortAttr{
		Active:    raw.State == abi.IBV_PORT_ACTIVE,
		LinkLayer: ibv.LinkInfiniBand,
		MTU:       mtuBytes(raw.ActiveMTU),
		LID:       raw.LID,
		GIDs:      int(raw.GIDs),
		PKeys:     int(raw.PKeys),
	}
	if raw.LinkLayer == abi.IBV_LINK_LAYER_ETHERNET {
		attr.LinkLayer = ibv.LinkEthernet
	}
	return attr, nil
}

func (d *device) QueryGID(port, index int) (ibv.GID, error) {
	attr, err := d.QueryPort(port)
	if err == nil {
		err = check.Range("GID index", index, 0, attr.GIDs-1)
	}
	if err != nil {
		return ibv.GID{}, err
	}
	var gid ibv.GID
	err = lib.queryGID.run(addrOf(d.context), uintptr(port), uintptr(index), uintptr(unsafe.Pointer(&gid)))
	return gid, err
}

func (d *device) QueryPKey(port, index int) (uint16, error) {
	attr, err := d.QueryPort(port)
	if err == nil {
		err = check.Range("partition key index", index, 0, attr.PKeys-1)
	}
	if err != nil {
		return 0, err
	}
	var key uint16
	err = lib.queryPKey.run(addrOf(d.context), uintptr(port), uintptr(index), uintptr(unsafe.Pointer(&key)))
	return bits.ReverseBytes16(key), err
}

// An object is something made from a device, which it retains until destroyed.
type object struct {
	device *device
	handle uintptr
	kind   census.Kind

	// mu orders destroy against the provider's own calls on the handle.
	mu        sync.Mutex
	destroyed bool
}

// adopt takes charge of a handle. onEvent, if any, hears its asynchronous events.
func (o *object) adopt(d *device, handle uintptr, kind census.Kind, onEvent func(int32)) {
	o.device, o.handle, o.kind = d, handle, kind
	d.Retain()
	census.Opened(kind)
	if onEvent != nil {
		d.setQueueHandler(handle, onEvent)
	}
}

// destroy frees the handle with f and then runs after, if any. An object that is
// still in use stays open. One whose device has gone is as good as freed.
func (o *object) destroy(f *function, after func()) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.destroyed {
		return nil
	}
	// The address may be another queue's as soon as f returns.
	onEvent := o.device.setQueueHandler(o.handle, nil)
	if err := f.run(o.handle); err != nil && !errors.Is(err, syscall.EIO) && o.device.err() == nil {
		o.device.setQueueHandler(o.handle, onEvent)
		return err
	}
	o.destroyed = true
	if after != nil {
		after()
	}
	census.Closed(o.kind)
	o.device.Release()
	return nil
}
