package rsock

import (
	"cmp"
	"math/bits"
	"os"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

const (
	// roomyMemory is the budget from which segments are large.
	roomyMemory                = 128 << 20
	smallSegment, largeSegment = 16 << 10, 32 << 10
	// A completion queue takes about a cqShare of the budget, within these bounds.
	cqShare, minCQEntries, maxCQEntries = 64, 1 << 12, 1 << 16
	// A send queue is deep while the budget has room for that, and else shallow:
	// a container's 8 MiB holds a thousand of those. Each inline size is about the
	// most that its depth can have without a larger ring.
	deepDepth, deepInline       = 63, 220
	shallowDepth, shallowInline = 15, 60
	// pollBatch is how many completions one Poll asks for.
	pollBatch = 32
	// refillBatch is how many receives are worth a post to the SRQ.
	refillBatch = 16
	// chunkBuffers is how many buffers are registered at a time.
	chunkBuffers = 8
	// minSendDepth leaves room for data beside the control messages' slots.
	minSendDepth = dataReserve + 4

	// maxRNRDelay is about the longest that a QP can ask for.
	maxRNRDelay = 655 * time.Millisecond

	// Ring entries as mlx5 lays them out, whose are the largest of the common adapters.
	cqEntrySize, recvEntrySize, sendEntryOverhead, sendEntryAlign = 64, 32, 196, 64
	// doorbellSize is a queue's part of a page that they share.
	doorbellSize = 64
	// cqEntryPrice allows for the quarter of a CQ that an SRQ can take.
	cqEntryPrice = cqEntrySize*4/3 + 1
)

// A sendQueue is the shape of a QP's. Its depth is one under a power of two,
// since some devices add an entry and then round up.
type sendQueue struct{ depth, inline int }

// sizing is every size that follows from a device and a budget.
type sizing struct {
	segment int
	// bufferPrice is what a connection pays for a receive buffer of its own. It
	// reaches a large segment's size gradually, before the segments do.
	bufferPrice int
	// page is the unit of pinned memory, or zero where none is pinned.
	page       int
	qpOverhead int
	// credits are offered to each peer: over an SRQ always, else at most.
	credits       int
	deep, shallow sendQueue
	// cqEntries is one under a power of two, as a sendQueue's depth is.
	cqEntries int
	// srqDepth is where the SRQ starts, or zero for none.
	srqDepth, maxSRQDepth int
	// spare is how many receive buffers may wait for readers.
	spare       int
	sendBuffers int
	// rnrDelay is the least wait before a send that found no receive is tried
	// again, and rnrDelayPerConn stretches it as connections come.
	rnrDelay, rnrDelayPerConn time.Duration
}

func sizeFor(attr ibv.DeviceAttr, cfg StackConfig, memory int64) sizing {
	s := sizing{
		segment: largeSegment, credits: 64, maxSRQDepth: 4096, spare: 160, rnrDelay: 300 * time.Microsecond,
		deep:    sendQueue{min(deepDepth, attr.MaxSendDepth), deepInline},
		shallow: sendQueue{min(shallowDepth, attr.MaxSendDepth), shallowInline},
	}
	sharedCredits := s.credits
	if memory < roomyMemory {
		s.segment, sharedCredits = smallSegment, 40
	}
	s.segment = cmp.Or(cfg.SegmentSize, s.segment)
	s.bufferPrice = cmp.Or(cfg.SegmentSize, int(min(max(memory/(roomyMemory/largeSegment), smallSegment), largeSegment)))
	if attr.PinsMemory {
		s.page, s.qpOverhead = cmp.Or(attr.PageSize, os.Getpagesize()), attr.QPOverhead
	}
	if attr.CopiesOnPost {
		s.deep.inline, s.shallow.inline, s.maxSRQDepth = s.segment, s.segment, 512
	}
	if attr.Emulated {
		// Every retry costs the CPUs that would have posted the receive.
		s.rnrDelay, s.rnrDelayPerConn = 20*time.Millisecond, 4*time.Millisecond
	}
	entries := min(max(memory/cqShare/cqEntrySize, minCQEntries), maxCQEntries)
	s.cqEntries = 1<<(bits.Len64(uint64(entries))-1) - 1
	if s.cqEntries = min(s.cqEntries, attr.MaxCQEntries); attr.MaxCQ == 1 {
		s.cqEntries = attr.MaxCQEntries
	}

	// Buffers get under a third of the budget, and the rest is for queues.
	buffers := int(min(memory/int64(s.segment), 1<<20))
	s.sendBuffers = max(buffers/10, chunkBuffers)
	receive := max(buffers/5, 2*chunkBuffers)
	s.spare = min(s.spare, receive/4)

	if attr.MaxRecvDepth == 0 || attr.MaxSRQDepth > 0 && attr.RetriesRNR && !cfg.NoSRQ {
		s.maxSRQDepth = min(s.maxSRQDepth, receive-s.spare, attr.MaxSRQDepth, s.cqEntries/4)
		s.srqDepth = min(sharedCredits+refillBatch, s.maxSRQDepth)
		s.credits = max(s.srqDepth-refillBatch, min(s.srqDepth, 8))
	} else {
		s.maxSRQDepth = 0
		s.credits = min(s.credits, attr.MaxRecvDepth, s.cqEntries/2)
	}
	if s.deep.depth > s.cqEntries/2 {
		s.deep = s.shallow
	}
	return s
}

// rnrDelayAmong keeps the retries of all of a device's connections together at
// a rate that leaves the receiver time to post.
func (s sizing) rnrDelayAmong(conns int) time.Duration {
	return min(max(s.rnrDelay, time.Duration(conns)*s.rnrDelayPerConn), maxRNRDelay)
}

// payload is the most that a message to a peer with the given segment holds.
func (s sizing) payload(peerSegment int) int { return min(s.segment, peerSegment) - wire.HeaderSize }

// qpBytes is what an adapter pins for a QP, at most.
func (s sizing) qpBytes(queue sendQueue, recvDepth int) int {
	size := s.ringBytes(queue.depth, roundUp(queue.inline+sendEntryOverhead, sendEntryAlign)) + s.inPages(s.qpOverhead)
	if recvDepth > 0 {
		size += s.ringBytes(recvDepth, recvEntrySize)
	}
	return size
}

// srqBytes allows for mlx5, which keeps as many entries again in reserve.
func (s sizing) srqBytes() int { return s.ringBytes(2*s.maxSRQDepth, recvEntrySize) }

func (s sizing) cqBytes() int { return s.ringBytes(s.cqEntries, cqEntrySize) }

// ringBytes is a power of two with room for one entry more, in whole pages, and
// the ring's doorbell.
func (s sizing) ringBytes(entries, entrySize int) int {
	if s.page == 0 {
		return 0
	}
	return s.inPages(1<<bits.Len(uint((entries+1)*entrySize-1))) + doorbellSize
}

func (s sizing) inPages(bytes int) int { return roundUp(bytes, max(s.page, 1)) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
