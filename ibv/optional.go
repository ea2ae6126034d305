package ibv

import (
	"net/netip"
	"time"
)

// A DeviceOpener is a [Provider] whose devices can be used without its
// connection manager.
type DeviceOpener interface {
	// DeviceNames lists the devices present.
	DeviceNames() ([]string, error)
	// OpenDevice returns the named device, or the first for "". The caller
	// releases it.
	OpenDevice(name string) (Device, error)
}

// An AddressLister is a [Provider] that knows the addresses of its devices.
type AddressLister interface {
	// LocalAddrs returns the IP addresses of the active ports that path allows,
	// other than loopback and link-local ones. It may take a few milliseconds.
	LocalAddrs(path Path) ([]PortAddr, error)
}

// A PortAddr is an IP address of one of a device's ports.
type PortAddr struct {
	Addr   netip.Addr
	Device string
	Port   int
}

// A LocalDevice is a [Device] that leads to one process of this host.
type LocalDevice interface {
	// Peer is that process, as the kernel named it when the device was made. It may
	// be called after the last Release too.
	Peer() Process
}

// A Process has the ids that this process's namespaces give it.
type Process struct {
	// PID is zero, and UID is -1, where it is not known.
	PID, UID int
}

// A PublishingQP is a [QP] whose sends go straight into memory that the peer
// reads, so that they survive this end's failure.
type PublishingQP interface {
	// Published reports whether every send posted so far is where the peer will
	// find it, whatever happens to the device or to this process.
	Published() bool
	// Intact reports that none of the messages which the peer counts as published
	// has been lost, or will be. After false, the connection ends.
	Intact() bool
}

// A DirectQP is a [PublishingQP] that can send with no request and no completion.
// Such a message goes at once, after all earlier sends, or not at all. Each
// TrySend counts as a post to the send queue, and so must not overlap another.
type DirectQP interface {
	// TrySend sends header and data as one message. It may decline for any reason,
	// such as a fault, which [QP.PostSend] would then report.
	TrySend(header, data []byte) Delivery
	// Claim lends size bytes of one of the peer's receives, so that a message is
	// built where it will arrive. It returns nil if other sends may need them all.
	Claim(size int) Claim
	// SameUser reports whether the peer, which can read and change the bytes of a
	// [Claim], runs as this process's user.
	SameUser() bool
}

// A Delivery is what became of a [DirectQP]'s message.
type Delivery uint8

// The fates of a message.
const (
	// NotSent has changed nothing.
	NotSent Delivery = iota
	// Unconfirmed was sent as the connection ended, so the peer may miss it.
	Unconfirmed
	// Published is where the peer will find it.
	Published
)

// A Claim is a receive of the peer's, which can see its bytes at any time. They
// stay valid until Release, even if the QP or the device is closed. A peer that
// closes its SRQ must close the regions of its receives too, and not post them again.
type Claim interface {
	Bytes() []byte
	// TrySend sends the first length bytes. Once Published they are the peer's.
	TrySend(length int) Delivery
	// Release must be called once, after any TrySend.
	Release()
}

// PortTables is a [Device] whose address tables can be read.
type PortTables interface {
	// QueryGID returns an entry below PortAttr.GIDs, zero if it is unused.
	QueryGID(port, index int) (GID, error)
	// QueryPKey returns a partition key below PortAttr.PKeys.
	QueryPKey(port, index int) (uint16, error)
}

// A GID is a port's global address. On RoCE it is an IP address.
type GID [16]byte

// String formats the GID as an IPv6 address.
func (g GID) String() string { return netip.AddrFrom16(g).String() }

// A ManualPD is a [PD] that makes QPs for the program to connect by itself.
type ManualPD interface {
	// CreateQP returns a QP in StateReset. On iWARP it fails with
	// errors.ErrUnsupported.
	CreateQP(cfg QPConfig) (ManualQP, error)
}

// A ManualQP is connected by Init, ReadyToReceive and ReadyToSend in turn,
// with addresses that the two programs have exchanged some other way.
type ManualQP interface {
	QP
	QueryableQP
	// Init binds the QP to a port. Receives may be posted from then on.
	Init(attr InitAttr) error
	ReadyToReceive(attr ReceiveAttr) error
	ReadyToSend(attr SendAttr) error
}

// InitAttr takes a QP to StateInit.
type InitAttr struct {
	Port      int
	PKeyIndex int
	// Access is what the peer may do through this QP.
	Access Access
}

// ReceiveAttr takes a QP to StateReadyToReceive.
type ReceiveAttr struct {
	// LID addresses the peer within an InfiniBand subnet.
	LID uint16
	// GID, unless zero, addresses it globally, from the local GID at GIDIndex.
	// RoCE needs it.
	GID      GID
	GIDIndex int
	// HopLimit and TrafficClass apply with a GID. A zero HopLimit means 64.
	HopLimit, TrafficClass uint8
	ServiceLevel           uint8
	// QP and PSN are the peer's QP number and first packet sequence number.
	QP, PSN uint32
	// MTU is 256, 512, 1024, 2048 or 4096.
	MTU int
	// ResponderDepth and RNRDelay are as in ConnParams.
	ResponderDepth uint8
	RNRDelay       time.Duration
}

// SendAttr takes a QP to StateReadyToSend.
type SendAttr struct {
	// PSN is this end's first packet sequence number.
	PSN uint32
	// AckTimeout is as in Path, except that zero waits for ever.
	AckTimeout time.Duration
	// Retry and RNRRetry, from 0 to 7, govern this end's sends.
	Retry, RNRRetry uint8
	InitiatorDepth  uint8
}

// A QueryableQP is a [QP] that reports its state.
type QueryableQP interface {
	Query() (QPAttr, error)
}

// QPAttr is the present state of a QP.
type QPAttr struct {
	State QPState
	// MTU is the path MTU in bytes, or zero where there are no packets.
	MTU int
	// PeerQP is the number of the QP at the other end.
	PeerQP uint32
}

// QPState is a state of a queue pair.
type QPState string

// The states of a queue pair.
const (
	StateReset          QPState = "RESET"
	StateInit           QPState = "INIT"
	StateReadyToReceive QPState = "RTR"
	StateReadyToSend    QPState = "RTS"
	StateDraining       QPState = "SQD"
	StateError          QPState = "ERR"
)

// A OneSidedQP is a [QP] that can reach into its peer's memory.
type OneSidedQP interface {
	// PostOneSided is as [QP.PostSend], and shares its queue.
	PostOneSided(requests []OneSidedRequest) (int, error)
}

// A OneSidedRequest is an OpWrite, OpWriteImmediate, OpRead, OpCompareSwap or
// OpFetchAdd.
type OneSidedRequest struct {
	ID    uint64
	Op    Op
	Flags SendFlags
	// List is gathered by a write and scattered to by a read. An atomic has one
	// entry of 8 bytes, for the old value in the host's byte order.
	List   []SGE
	Remote RemoteAddr
	// Immediate goes with OpWriteImmediate.
	Immediate uint32
	// Operand is what OpFetchAdd adds, or what OpCompareSwap stores if the word
	// equals Compare.
	Operand, Compare uint64
}

// A ResizableCQ is a [CQ] whose size can change while it is in use.
type ResizableCQ interface {
	// Resize keeps the queued completions, and fails if they would not fit. It
	// must not overlap Poll or Arm. An adapter that cannot resize returns
	// errors.ErrUnsupported.
	Resize(entries int) error
}

// A ParkingCQ is a [CQ] that needs no goroutine while it is quiet.
type ParkingCQ interface {
	// WaitOrPark is Wait, or else returns parked at once. In that case it calls resume,
	// which must not block, when Wait would have returned. Then call it again.
	WaitOrPark(resume func()) (parked bool, err error)
}

// A SparseMR is an [MR] that takes pages as they are touched.
type SparseMR interface {
	// Discard may give back the pages within a part that is not in use, which then
	// read as zeros.
	Discard(offset, length int)
}
