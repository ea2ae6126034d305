// Package sizing works out the size of every queue and pool from what a device
// can do and the memory that it may pin. docs/sizing.md has the results.
package sizing

import (
	"cmp"
	"math"
	"math/bits"
	"os"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

const (
	// RefillBatch is how many receives are worth a post to the SRQ.
	RefillBatch = 16
	// ChunkBuffers is how many buffers are registered at a time.
	ChunkBuffers = 8
	// Slab is the registered memory of a queue pair that cannot send inline.
	Slab = 4 << 10
	// MaxPayload is the most data in a message, unless the program sets the segment.
	MaxPayload = 64 << 10
	// MaxInline is the longest message that is built for an inline send.
	MaxInline = deepInline

	// MemoryRemedy is the advice when registered memory runs out.
	MemoryRemedy = "raise RLIMIT_MEMLOCK (ulimit -l), and MemoryLimit or RNET_MEMORY_LIMIT if set"
)

const (
	// roomyMemory is the budget from which segments are large and CQs several.
	roomyMemory = 128 << 20
	// A full message's payload doubles at roomyMemory, and again at twice that.
	smallPayload, roomyPayload = 16 << 10, 32 << 10
	// A payload starts on a cache line, or with a roomy budget on a disk block.
	cacheLine, diskBlock = 64, 4 << 10
	// A completion queue takes about a cqShare of the budget, within these bounds.
	cqShare, minCQEntries, maxCQEntries = 64, 1 << 12, 1 << 16
	// A send queue is deep while the budget has room for that, and else Shallow:
	// a container's 8 MiB holds a thousand of those. Each inline size is about the
	// most that its depth can have without a larger ring.
	deepDepth, deepInline       = 63, 220
	shallowDepth, shallowInline = 15, 60
	// coresPerCQ is how many cores make another completion queue worth its memory.
	coresPerCQ = 4
	// minSendDepth leaves room for data beside the slots kept for control messages.
	minSendDepth = 7

	// maxRNRDelay is about the longest that a QP can ask for.
	maxRNRDelay = 655 * time.Millisecond

	// Ring entries as mlx5 lays them out, whose are the largest of the common adapters.
	cqEntrySize, recvEntrySize, sendEntryOverhead, sendEntryAlign = 64, 32, 196, 64
	// doorbellSize is a queue's part of a page that they share.
	doorbellSize = 64
	// cqEntryPrice allows for the quarter of a CQ that an SRQ can take.
	cqEntryPrice = cqEntrySize*4/3 + 1
)

// A SendQueue is the shape of a QP's. Its depth is one under a power of two,
// since some devices add an entry and then round up.
type SendQueue struct{ Depth, Inline int }

// Sizes holds every size that follows from a device and a budget.
type Sizes struct {
	// Segment is the longest message, with its header.
	Segment int
	// Lead is the gap before each buffer that aligns its payload.
	Lead int
	// BufferPrice is what a connection pays for a receive buffer of its own. It
	// reaches a large segment's size gradually, before the segments do.
	BufferPrice int
	// Page is the unit of pinned memory, or zero where none is pinned.
	Page       int
	qpOverhead int
	// Credits are offered to each peer: over an SRQ always, else at most.
	Credits       int
	Deep, Shallow SendQueue
	// CQEntries is one under a power of two, as a SendQueue's depth is.
	CQEntries int
	// parallelCQs bounds the CQs that are added only for speed.
	parallelCQs int
	// SRQDepth is where the SRQ starts, or zero for none.
	SRQDepth, MaxSRQDepth int
	// FloorReceives is the most that the SRQ holds for quiet connections.
	FloorReceives int
	// LooseConns is up to how many connections a quiet one's peer may pass its share.
	LooseConns int
	// Spare is how many receive buffers may wait for readers.
	Spare       int
	SendBuffers int
	// rnrDelay is the least wait before a send that found no receive is tried
	// again, and rnrDelayPerConn stretches it as connections come.
	rnrDelay, rnrDelayPerConn time.Duration
}

// Options are what a program may choose. The zero value works.
type Options struct {
	SegmentSize int
	NoSRQ       bool
}

// For returns the sizes for a device that may pin memory bytes.
func For(attr ibv.DeviceAttr, cfg Options, memory int64) Sizes {
	s := Sizes{
		Credits: 64, MaxSRQDepth: 4096, Spare: 160, LooseConns: 16, rnrDelay: 300 * time.Microsecond,
		Deep:    SendQueue{min(deepDepth, attr.MaxSendDepth), deepInline},
		Shallow: SendQueue{min(shallowDepth, attr.MaxSendDepth), shallowInline},
	}
	sharedCredits := s.Credits
	if memory < roomyMemory {
		sharedCredits = 40
	}
	shared := attr.MaxRecvDepth == 0 || attr.MaxSRQDepth > 0 && attr.RetriesRNR && !cfg.NoSRQ
	page := cmp.Or(attr.PageSize, os.Getpagesize())
	// Shared memory gives back the pages of single buffers, so no two may share one.
	s.sizeBuffers(cfg.SegmentSize, memory, shared, attr.MaxReceiveMemory > 0 && page > diskBlock)
	if attr.PinsMemory {
		s.Page, s.qpOverhead = page, attr.QPOverhead
	}
	if attr.CopiesOnPost {
		s.Deep.Inline, s.Shallow.Inline = s.Segment, s.Segment
	}
	if attr.SinglePeer {
		s.MaxSRQDepth = 512 // every other peer has a queue too
		s.LooseConns = math.MaxInt
		// One poll can empty the queue before any reader has run. With fewer spares
		// their bytes would be copied aside, to memory that is no cheaper.
		s.Spare = s.MaxSRQDepth
	}
	if memory >= roomyMemory {
		s.parallelCQs = attr.CompletionVectors
	}
	if attr.Emulated {
		// Every retry costs the CPUs that would have posted the receive.
		s.rnrDelay, s.rnrDelayPerConn = 20*time.Millisecond, 4*time.Millisecond
	}
	entries := min(max(memory/cqShare/cqEntrySize, minCQEntries), maxCQEntries)
	s.CQEntries = 1<<(bits.Len64(uint64(entries))-1) - 1
	if s.CQEntries = min(s.CQEntries, attr.MaxCQEntries); attr.MaxCQ == 1 {
		s.CQEntries = attr.MaxCQEntries
	}

	// Buffers get under a third of the budget, and the rest is for queues.
	buffers := int(min(memory/int64(s.InPages(ChunkBuffers*s.Stride())/ChunkBuffers), 1<<20))
	s.SendBuffers = max(buffers/10, ChunkBuffers)
	receive := max(buffers/5, 2*ChunkBuffers)
	s.Spare = min(s.Spare, receive/4)
	if attr.MaxReceiveMemory > 0 {
		receive = min(receive, attr.MaxReceiveMemory/roundUp(ChunkBuffers*s.Stride(), page)*ChunkBuffers)
		s.Spare = min(s.Spare, receive/2)
	}

	if shared {
		s.MaxSRQDepth = min(s.MaxSRQDepth, receive-s.Spare, attr.MaxSRQDepth, s.CQEntries/4)
		s.SRQDepth = min(sharedCredits+RefillBatch, s.MaxSRQDepth)
		s.Credits = max(s.SRQDepth-RefillBatch, min(s.SRQDepth, 8))
		// A small budget is better spent on connections. And with a single peer, a
		// send that finds no receive waits only until one is posted.
		if shares := s.MaxSRQDepth - RefillBatch; !attr.SinglePeer {
			s.FloorReceives = max(min(shares/4, shares/2-s.Credits), 0)
		}
	} else {
		s.MaxSRQDepth = 0
		s.Credits = min(s.Credits, attr.MaxRecvDepth, s.CQEntries/2)
	}
	if s.Deep.Depth > s.CQEntries/2 {
		s.Deep = s.Shallow
	}
	return s
}

// sizeBuffers chooses the segment, unless the program has. The largest is only
// for an SRQ, since a connection's own receives would cost it twice as much.
// roundStride takes the room for the header out of the payload.
func (s *Sizes) sizeBuffers(segment int, memory int64, shared, roundStride bool) {
	payload, align := smallPayload, cacheLine
	if memory >= roomyMemory {
		payload, align = roomyPayload, diskBlock
	}
	if memory >= 2*roomyMemory && shared {
		payload = MaxPayload
	}
	if roundStride {
		payload -= align
	}
	if s.Segment = cmp.Or(segment, wire.HeaderSize+payload); s.Payload()%align == 0 {
		s.Lead = align - wire.HeaderSize
	}
	if s.BufferPrice = s.Stride(); segment == 0 {
		s.BufferPrice = max(s.BufferPrice, int(min(memory, roomyMemory)*(roomyPayload+diskBlock)/roomyMemory))
	}
}

// Payload is the most data in a message.
func (s *Sizes) Payload() int { return s.Segment - wire.HeaderSize }

// Stride is the memory that a buffer takes.
func (s *Sizes) Stride() int { return s.Lead + s.Segment }

// Usable reports whether the queues are long enough for a stream.
func (s *Sizes) Usable() bool { return s.Shallow.Depth >= minSendDepth && s.Credits >= credits.Min }

// WantedCQs is how many CQs are worth having for so many processors.
func (s *Sizes) WantedCQs(processors int) int { return min(s.parallelCQs, processors/coresPerCQ) }

// QueuePrice is what a QP's queues cost the budget: their rings, and their share of a CQ.
func (s *Sizes) QueuePrice(queue SendQueue, recvDepth int) int {
	if s.Page == 0 {
		return 0
	}
	return s.QPBytes(queue, recvDepth) + (queue.Depth+recvDepth)*cqEntryPrice
}

// RNRDelayAmong keeps the retries of the connections that may find no receive at
// a rate that leaves the receiver time to post.
func (s *Sizes) RNRDelayAmong(conns int) time.Duration {
	return min(max(s.rnrDelay, time.Duration(conns)*s.rnrDelayPerConn), maxRNRDelay)
}

// QPBytes is what an adapter pins for a QP, at most.
func (s *Sizes) QPBytes(queue SendQueue, recvDepth int) int {
	size := s.ringBytes(queue.Depth, roundUp(queue.Inline+sendEntryOverhead, sendEntryAlign)) + s.InPages(s.qpOverhead)
	if recvDepth > 0 {
		size += s.ringBytes(recvDepth, recvEntrySize)
	}
	return size
}

// SRQBytes allows for mlx5, which keeps as many entries again in reserve.
func (s *Sizes) SRQBytes() int { return s.ringBytes(2*s.MaxSRQDepth, recvEntrySize) }

// CQBytes is what an adapter pins for a CQ.
func (s *Sizes) CQBytes() int { return s.ringBytes(s.CQEntries, cqEntrySize) }

// ringBytes is a power of two with room for one entry more, in whole pages, and
// the ring's doorbell.
func (s *Sizes) ringBytes(entries, entrySize int) int {
	if s.Page == 0 {
		return 0
	}
	return s.InPages(1<<bits.Len(uint((entries+1)*entrySize-1))) + doorbellSize
}

// InPages rounds bytes up to what pinning them takes.
func (s *Sizes) InPages(bytes int) int { return roundUp(bytes, max(s.Page, 1)) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
