package ibv

// A Device is an adapter, or what stands in for one. It is reference-counted.
type Device interface {
	Attr() DeviceAttr
	// QueryPort describes a port, counted from 1.
	QueryPort(port int) (PortAttr, error)
	AllocPD() (PD, error)
	CreateCQ(cfg CQConfig) (CQ, error)
	// Subscribe calls handler for EventPortUp, EventPortDown, EventDeviceFatal
	// and EventDeviceRemoved until cancel is called. After either of the last
	// two the device is good only for closing its objects; should the adapter
	// return, it is a new Device.
	Subscribe(handler func(Event)) (cancel func())
	// Retain adds a reference for a caller that already holds one.
	Retain()
	// Release drops a reference. The last one closes the device.
	Release()
}

// DeviceAttr is what a device can do. It does not change.
type DeviceAttr struct {
	Name  string
	Ports int
	// CompletionVectors is how many interrupts CQs can be spread over.
	CompletionVectors int

	MaxQP, MaxCQ int
	// MaxCQEntries bounds one CQ.
	MaxCQEntries int
	// MaxSendDepth and MaxRecvDepth bound a QP's queues. A MaxRecvDepth of zero
	// means that every QP needs an SRQ.
	MaxSendDepth, MaxRecvDepth int
	// MaxSRQDepth bounds an SRQ. Zero means that the device has none.
	MaxSRQDepth int
	// MaxReceiveMemory, unless zero, bounds the bytes of all regions with AccessLocalWrite.
	MaxReceiveMemory int
	// MaxSGE bounds a gather list. It is at least 2.
	MaxSGE int
	// MaxReadSGE bounds the list of a READ. On most iWARP adapters it is 1.
	MaxReadSGE int
	// MaxResponderDepth and MaxInitiatorDepth bound outstanding READs and
	// atomics on one QP.
	MaxResponderDepth, MaxInitiatorDepth int

	// RetriesRNR says that a send which finds no receive is tried again.
	// Without it, as on iWARP, such a send ends the connection.
	RetriesRNR bool
	// CompletesEarly says that a send may complete while its bytes are still on
	// this host, as on iWARP, and that a flush can then undo it or a disconnect.
	// Both ends of a connection agree on this and on HidesFailures.
	CompletesEarly bool
	// HidesFailures says that a connection which fails ends in the same way as
	// one that the peer has left, as on iWARP.
	HidesFailures bool
	// DisconnectFlushes says that the peer's leaving can flush the QP, and that
	// this can be seen before EventDisconnected.
	DisconnectFlushes bool
	// DisconnectStatus, unless StatusSuccess, is the status of a send that has
	// failed only because the connection is gone.
	DisconnectStatus Status
	// PinsMemory says that registered memory and the queues' rings count
	// against RLIMIT_MEMLOCK.
	PinsMemory bool
	// PageSize is the unit in which it is pinned. Zero means the host's.
	PageSize int
	// QPOverhead is what the driver pins for a QP beyond the entries asked for.
	QPOverhead int
	// CopiesOnPost says that posting a send does all the work of it, so that a
	// message of any size may go inline and waiting to batch gains nothing.
	CopiesOnPost bool
	// NoticesPeerDeath says that an idle connection hears EventDisconnected
	// when its peer is gone, so that it needs no probes.
	NoticesPeerDeath bool
	// SinglePeer says that all of the device's connections lead to one process.
	// It is removed when that process goes, and a program may have many like it.
	SinglePeer bool
	// PeerSharesCores says that the peer runs on this host, and so may be
	// waiting for the core of a call that spins.
	PeerSharesCores bool
	// FixedLimits says that no setting of a driver raises the limits above.
	FixedLimits bool
	// Emulated says that the host's own CPUs move the packets, as on Soft-RoCE,
	// so that spinning competes with the transfer.
	Emulated bool
	// OneSided says that QPs implement OneSidedQP, and Atomics that they accept
	// its atomic operations too.
	OneSided, Atomics bool
}

// PortAttr is the present state of a port.
type PortAttr struct {
	Active    bool
	LinkLayer LinkLayer
	// MTU is the active path MTU in bytes, or zero where there are no packets.
	MTU int
	// LID is the port's InfiniBand local identifier.
	LID uint16
	// GIDs and PKeys are the lengths of the port's tables.
	GIDs, PKeys int
}

// LinkLayer is the kind of wire behind a port.
type LinkLayer string

// The link layers.
const (
	LinkInfiniBand LinkLayer = "InfiniBand"
	LinkEthernet   LinkLayer = "Ethernet"
	LinkMemory     LinkLayer = "memory"
)

// A PD is a protection domain: its QPs can reach its memory and no other.
type PD interface {
	// AllocMR maps size zeroed bytes outside the Go heap and registers them.
	// Past a limit the error matches ENOMEM.
	AllocMR(size int, access Access) (MR, error)
	CreateSRQ(cfg SRQConfig) (SRQ, error)
	Close() error
}

// Access is what a device may do with a memory region besides reading it for
// its own process.
type Access uint8

// The access rights. Receive buffers and the targets of READs and atomics need
// AccessLocalWrite, and so do AccessRemoteWrite and AccessRemoteAtomic.
//
// Without a remote right, the bytes of a message may land in any order, and only
// its completion says that they are there.
const (
	AccessLocalWrite Access = 1 << iota
	AccessRemoteWrite
	AccessRemoteRead
	AccessRemoteAtomic
)

// An MR is a registered memory region.
type MR interface {
	// Bytes is the memory. That of AllocMR is page-aligned, and touching it after
	// Close may crash.
	Bytes() []byte
	// LocalKey goes in an SGE that lies in the region.
	LocalKey() uint32
	// Remote is what a peer needs to reach the region's first byte.
	Remote() RemoteAddr
	// Deregister takes the region from the device, so that its keys stop
	// working and its PD can close. The memory stays mapped until Close, which
	// may then outlive the device.
	Deregister() error
	// Close deregisters, and unmaps what AllocMR mapped. No posted request may
	// refer to the region.
	Close() error
}

// RemoteAddr is a place in a peer's registered memory.
type RemoteAddr struct {
	Addr uint64
	Key  uint32
}

// Add returns the place offset bytes further on.
func (a RemoteAddr) Add(offset int) RemoteAddr {
	return RemoteAddr{Addr: a.Addr + uint64(offset), Key: a.Key}
}
