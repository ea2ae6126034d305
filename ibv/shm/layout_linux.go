package shm

import "sync/atomic"

// The sizes that both ends must agree on. Changing one makes a new version.
const (
	recvSlots = 1024
	// messageSlots has one to spare, for a message that crosses the withdrawal of its receive.
	messageSlots = recvSlots + 1
	controlSlots = 256
	loanSlots    = 16
	slotPayload  = 104
	arenaOffset  = 2 << 20
	maxArenaSize = 256 << 20
)

// header starts a region. A region holds what travels towards its owner.
//
// The peer can write any of it at any moment, so a value is loaded once and
// checked before use. Words with different writers or rates are 128 bytes
// apart, since processors fetch cache lines in pairs. Indices count from zero
// and never wrap.
type header struct {
	cqBell      bellState
	_           [120]byte
	controlBell bellState
	_           [120]byte

	// floor is the first receive of the present SRQ. Those below are withdrawn.
	floor atomic.Uint64
	// closedListeners counts the owner's listeners that joined this link and have closed.
	closedListeners atomic.Uint32
	// ended says that the link has, before the owner's last look at a QP's slots.
	ended atomic.Uint32
	// discardable lets the peer clear the present SRQ's receives, and lead bytes before each.
	discardable, lead atomic.Uint32
	// shed is the verdict with which the owner has given the link up, before it ends it.
	shed atomic.Uint32
	_    [100]byte
	// posted counts the receives offered in descriptors.
	posted atomic.Uint64
	_      [120]byte
	// starved is set by a peer that waits for posted to move.
	starved atomic.Uint32
	_       [124]byte
	// copying counts the peer's copies to the arena that are under way.
	copying atomic.Uint32
	_       [124]byte
	// controlTaken counts the control messages that the owner has read.
	controlTaken atomic.Uint64
	_            [120]byte
	// controlFull is set by a peer that waits for controlTaken to move.
	controlFull atomic.Uint32
	_           [124]byte
	// lent holds the receives that the peer has lent to its program, and zero elsewhere.
	lent [loanSlots]atomic.Uint64
	// slotsTaken is at most the count of slots that the owner has read.
	slotsTaken atomic.Uint64
	// trimmed is the sum of slotsTaken and posted, as the peer's last trim saw them.
	trimmed atomic.Uint64
	// narrow is how much of the arena is mapped from the start.
	narrow uint32
	// wideAsked counts the owner's changes of mind, and is odd while it wants all of it
	// mapped. The peer copies that to wideAgreed once it is.
	wideAsked, wideAgreed atomic.Uint32
	_                     [740]byte

	// handles and descriptors are the ring of receives. A handle is what a slot
	// calls the receive, since one may stay claimed while the ring goes round.
	handles     [recvSlots]uint16
	descriptors [recvSlots]uint64
	control     [controlSlots]controlSlot
	slots       [messageSlots]slot
}

// A descriptor holds an arena offset in the low half and a length in the high.
type descriptor uint64

func describe(offset, length uint32) descriptor { return descriptor(length)<<32 | descriptor(offset) }

func (d descriptor) offset() uint64 { return uint64(uint32(d)) }
func (d descriptor) length() uint64 { return uint64(d >> 32) }
func (d descriptor) end() uint64    { return d.offset() + d.length() }

// noQP is in a slot that hands its receive back unused.
const noQP = 0

// A slot announces a message.
type slot struct {
	// stamp is the index plus one, and is written last.
	stamp  atomic.Uint64
	qp     uint32
	length uint32
	// handle names the receive that it took, and floor is the low half of the
	// header's at that time.
	handle, floor uint32
	// payload is the message if it fits. Otherwise it is in the receive buffer.
	payload [slotPayload]byte
}

// A controlSlot carries a connection manager's message, stamped as a slot is.
type controlSlot struct {
	stamp   atomic.Uint64
	message controlMessage
}

type controlKind uint8

const (
	controlRequest controlKind = iota + 1
	controlAccept
	controlReject
	controlDisconnect
)

// portTerms say when the listener may replace a request's source port.
type portTerms uint8

const (
	// replaceIfTaken comes from a dialer that may not read the accept's port.
	replaceIfTaken portTerms = iota
	replaceNever
	replaceFreely
)

type controlMessage struct {
	// id names the connection, and is its QP number at both ends.
	id         uint32
	kind       controlKind
	rnrRetry   uint8
	privateLen uint8
	// verdict is why the provider itself rejected a request, or else zero.
	verdict   verdict
	rnrMicros uint32
	// sourcePort is proposed by a request, and settled by the accept.
	sourcePort uint16
	portTerms  portTerms
	_          uint8
	source     [16]byte
	target     [16]byte
	private    [56]byte
	// zone is the interface of the link-local addresses, or zero.
	zone       uint32
	targetPort uint16
	_          [10]byte
}

// bellState is the shared half of a doorbell.
type bellState struct {
	armed atomic.Uint32
	// rings lets the owner see a ring that came before it began to wait.
	rings atomic.Uint32
}
