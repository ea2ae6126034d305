package ibv

// CQConfig describes a completion queue.
type CQConfig struct {
	// Entries must cover every request that can be outstanding on the queues
	// that use the CQ, unsignaled ones too. An overrun kills the CQ.
	Entries int
	// Vector is below DeviceAttr.CompletionVectors.
	Vector int
	// OnEvent hears EventCQError. It may be nil.
	OnEvent func(Event)
}

// A CQ is a completion queue with its completion channel.
type CQ interface {
	// Poll moves completions to into and returns their number. Fewer than
	// len(into) means that the queue was empty. An error means that it is dead.
	Poll(into []Completion) (int, error)
	// Arm makes the next new completion end a Wait. It says nothing of those
	// already queued, so poll again after it. Arm again after every Wait: mlx5
	// ignores the call while a Wait is still owed for the last one.
	Arm() error
	// Wait parks the goroutine, not a thread, until an armed completion comes
	// or Wake is called. Either counts even if it came before Wait. It may also
	// return for no reason. It returns when the CQ or its adapter fails, for the
	// next Poll or Arm to say so. After Close it returns net.ErrClosed.
	Wait() error
	// Wake ends the present Wait, or else the next.
	Wake()
	Close() error
}

// A Completion reports one finished request. When Status is not
// StatusSuccess, only ID, QP, Status and VendorErr hold.
type Completion struct {
	ID uint64
	// QP is the number of the local queue pair.
	QP uint32
	// Len is the size of a received message.
	Len uint32
	// Immediate is the value that came with OpRecvImmediate.
	Immediate uint32
	VendorErr uint32
	Status    Status
	Op        Op
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	Depth int
	// Discardable lets the device give back the pages of a posted receive, and of the
	// Lead bytes before it, which then read as zeros. No two receives may overlap so.
	// The device may also hand one back, with StatusFlushed and QP 0, to have its region closed.
	Discardable bool
	Lead        int
	// OnEvent hears EventSRQLimit and EventSRQError. It may be nil.
	OnEvent func(Event)
}

// An SRQ is a receive queue that many QPs draw from. It is never flushed: its
// buffers belong to the device until they complete or it is closed.
type SRQ interface {
	// PostRecv is as [QP.PostRecv].
	PostRecv(requests []RecvRequest) (int, error)
	// ArmLimit asks for one EventSRQLimit when fewer than limit receives are
	// left. A device without the event returns errors.ErrUnsupported.
	ArmLimit(limit int) error
	Close() error
}

// QPConfig describes a reliable-connected queue pair.
type QPConfig struct {
	// CQ takes the completions of both directions.
	CQ CQ
	// SRQ, if set, replaces the QP's own receive queue and RecvDepth.
	SRQ                  SRQ
	SendDepth, RecvDepth int
	// MaxSGE is the longest gather list. Zero means 1.
	MaxSGE int
	// Inline is the inline size wished for. [QP.MaxInline] is the one granted.
	Inline int
	// OnEvent hears EventQPError. It may be nil.
	OnEvent func(Event)
}

// A QP is a reliable-connected queue pair. A failed request puts it in the
// error state, where every other request, present or later, completes with
// StatusFlushed, signaled or not. On iWARP the end of the connection does so
// too. On some devices, of any kind, a later post instead fails with a
// *StatusError of StatusFlushed.
type QP interface {
	// Num is unique on the device until Close, and may then be used again.
	Num() uint32
	// MaxInline is the largest message that SendInline takes. It may be zero.
	MaxInline() int
	// PostSend posts requests in order with one doorbell and returns how many
	// it took; after an error those still stand. A request's slot is free only
	// when its own completion, or a later one's, has been polled.
	PostSend(requests []SendRequest) (int, error)
	// PostRecv posts receives in order and returns how many it took.
	PostRecv(requests []RecvRequest) (int, error)
	// Flush puts the QP in the error state, and waits a bounded time until all
	// that it took from an SRQ is in the CQ. Poll the CQ empty between Flush
	// and Close: some devices erase a closed QP's completions.
	Flush() error
	// Close destroys the QP, after which the device touches none of its buffers.
	Close() error
}

// An SGE is one piece of a message.
type SGE struct {
	// Buf lies in the region whose LocalKey is Key, and belongs to the device
	// until the request, or a later one on its queue, has completed. It is not
	// empty.
	Buf []byte
	Key uint32
}

// A RecvRequest offers a buffer for one message.
type RecvRequest struct {
	ID uint64
	SGE
}

// A SendRequest is an OpSend, or an OpProbe with no list.
type SendRequest struct {
	ID    uint64
	Op    Op
	Flags SendFlags
	List  []SGE
}

// SendFlags qualify a request on the send queue.
type SendFlags uint8

const (
	// SendSignaled asks for a completion on success too.
	SendSignaled SendFlags = 1 << iota
	// SendInline copies the bytes during the post. They may lie in any memory
	// and need no key. Only a device that CopiesOnPost is sure to gather more
	// than one entry, and it refuses memory that faults with a bare EFAULT, which
	// leaves the QP as it was.
	SendInline
	// SendFence holds the request until earlier READs and atomics are done.
	SendFence
)

// Op is an operation.
type Op uint8

const (
	// OpSend delivers a message into the peer's next receive.
	OpSend Op = iota
	// OpProbe is a zero-length RDMA WRITE. The peer's device acknowledges it
	// without a receive, a key or a completion. It completes as OpWrite.
	OpProbe
	// OpWrite copies into the peer's memory.
	OpWrite
	// OpWriteImmediate also takes one of the peer's receives, which completes
	// as OpRecvImmediate. It completes as OpWrite.
	OpWriteImmediate
	// OpRead copies from the peer's memory.
	OpRead
	// OpCompareSwap and OpFetchAdd change an aligned 8-byte word of the peer's
	// and fetch its old value.
	OpCompareSwap
	OpFetchAdd
	// OpRecv and OpRecvImmediate appear only in completions.
	OpRecv
	OpRecvImmediate
)
