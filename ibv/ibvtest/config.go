package ibvtest

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// Config describes a fabric. The zero value is InfiniBand without delay.
type Config struct {
	// IWARP takes away RNR retry, immediate data, atomics, manual QPs and READs
	// into several buffers. A send completes once it is buffered locally. What is
	// buffered still arrives after Disconnect, but is lost if the QP is flushed
	// or closed before that.
	// Its ports are TCP's: see [Host.HoldTCPPort].
	IWARP bool
	// IWARPNet makes iWARP of only those devices whose first address is in it.
	// They cannot connect to the others.
	IWARPNet netip.Prefix
	// IPv4Only makes devices refuse to listen or connect on IPv6. A listener on
	// the unspecified IPv6 address still serves IPv4.
	IPv4Only bool
	// NoAtomics takes away atomics.
	NoAtomics bool
	// NoLastWQEEvent makes Flush of a QP with an SRQ take 20 ms, as it does where
	// the device never says that it is done.
	NoLastWQEEvent bool
	// RefusesLatePosts makes a failed QP refuse posts, as it does on iWARP.
	RefusesLatePosts bool
	// NoSRQ takes away shared receive queues.
	NoSRQ bool
	// MaxInline is the largest inline size granted. Zero means 256, and a
	// negative value none.
	MaxInline int
	// InlineFirstEntryOnly makes an inline request lose all but the first entry of
	// its list, with no error.
	InlineFirstEntryOnly bool
	// MaxSGE bounds a gather list. Zero means 16.
	MaxSGE int
	// MaxQP and MaxCQEntries are each device's limits. Zero means 262,144 QPs
	// and 4,194,303 entries.
	MaxQP, MaxCQEntries int
	// Vectors is the number of completion vectors. Zero means 4.
	Vectors int
	// Ports is how many of a host's addresses share a device, as its ports.
	// Zero means 1.
	Ports int
	// Memlock bounds the bytes that a host pins, in regions and in the rings of
	// its queues, and makes its devices report PinsMemory. Zero means no bound.
	Memlock int64
	// PageSize is the unit in which each region and ring is pinned, a power of
	// two. Zero means 4096.
	PageSize int
	// QPOverhead is pinned for each QP besides its rings.
	QPOverhead int
	// MLX5Rings gives queues the sizes that they have on mlx5, with their doorbell
	// pages, and grants all the inline room that a send entry then has.
	MLX5Rings bool

	// MaxDelay bounds the random delay of each delivery, acknowledgement,
	// notification and event. With zero, a send is delivered and completed
	// inside its post, and only its first and last 64 bytes are watched for
	// changes.
	MaxDelay time.Duration
	// Seed chooses the delays. The order of goroutines is still the runtime's.
	Seed uint64
	// RetryTimeout is how long a send or a connection request tries a peer that
	// does not answer. Zero means 20 ms plus 20 times MaxDelay.
	RetryTimeout time.Duration
	// SkipPayload moves only the first 64 bytes of a send, and does not watch
	// its buffer, so that a benchmark measures the program alone.
	SkipPayload bool

	// Tap sees each request as it reaches its peer. The fabric stands still
	// meanwhile, so Tap must not call it.
	Tap func(Message)
	// OnViolation, if set, hears violations instead of the test failing. Like
	// Tap, it must not call the fabric.
	OnViolation func(error)
}

// A Message is a request as [Config.Tap] sees it.
type Message struct {
	// From and To are the two ends. Manual QPs have port 0.
	From, To netip.AddrPort
	Op       ibv.Op
	// Inline says that the request was posted with [ibv.SendInline].
	Inline bool
	// Data is the receive buffer that an OpSend has just filled. Tap may change
	// it, to play a faulty peer, but not keep it.
	Data []byte
}

// Counters are what a host has done so far.
type Counters struct {
	// Calls counts the verbs calls that [Host.FailCall] can fail.
	Calls int64
	// Doorbells counts calls of PostSend and PostOneSided.
	Doorbells int64
	// Sends counts the requests that they posted, and Bytes their payload.
	Sends, InlineSends, SignaledSends, Bytes int64
	// RecvPosts counts posted receive requests.
	RecvPosts int64
	// Polls and Arms count calls, and Wakeups the Waits that a completion ended.
	Polls, Arms, Wakeups int64
	// RNRs counts the host's sends that found no receive.
	RNRs int64
	// TCPListens counts the listeners that took a TCP port on an iWARP device,
	// and TCPDials the requests that such a device sent to one.
	TCPListens, TCPDials int64
	// PinnedBytes is what counts against Config.Memlock now.
	PinnedBytes int64
}

// Limits of every simulated device.
const (
	maxQueueDepth = 32768
	maxReadDepth  = 16
	pageSize      = 4096
	// headSize is what SkipPayload moves.
	headSize = 64
	// lastWQEGrace is what Flush takes with NoLastWQEEvent.
	lastWQEGrace = 20 * time.Millisecond
)

func (c Config) withDefaults() Config {
	c.MaxInline = max(cmp.Or(c.MaxInline, 256), 0)
	c.MaxQP = cmp.Or(c.MaxQP, 1<<18)
	c.MaxCQEntries = cmp.Or(c.MaxCQEntries, 1<<22-1)
	c.Vectors = cmp.Or(c.Vectors, 4)
	c.MaxSGE = cmp.Or(c.MaxSGE, 16)
	c.PageSize = cmp.Or(c.PageSize, pageSize)
	c.Ports = cmp.Or(c.Ports, 1)
	c.RetryTimeout = cmp.Or(c.RetryTimeout, 20*time.Millisecond+20*c.MaxDelay)
	return c
}

func (c *Config) maxSRQDepth() int {
	switch {
	case c.NoSRQ:
		return 0
	case c.MLX5Rings:
		return maxQueueDepth - 1
	}
	return maxQueueDepth
}

func (c *Config) valid() bool {
	return min(c.MaxQP, c.MaxCQEntries, c.Vectors, c.Ports) >= 0 && c.Memlock >= 0 && min(c.MaxDelay, c.RetryTimeout) >= 0 &&
		c.QPOverhead >= 0 && (c.MaxSGE == 0 || c.MaxSGE >= 2) && (c.PageSize == 0 || c.PageSize >= pageSize && c.PageSize&(c.PageSize-1) == 0)
}
