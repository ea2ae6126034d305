// Package buffers keeps the memory that a device's queue pairs share: pools of
// registered buffers, the receives posted from them, and the budgets that pay
// for it all. It knows who holds a buffer only as a [Holder].
//
// A caller may hold its own lock around any call but [Receives.Open] and
// [Receives.Replenish], which may evict a Holder.
package buffers

import (
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/sizing"
)

// Pools is the registered memory of one device. Each direction has a pool of
// its own, so sends cannot starve receives.
type Pools struct {
	Send SendPool
	Recv Pool
	// Slabs are for short messages, where the device has no inline room.
	Slabs Pool
	// Receives posts Recv's buffers.
	Receives Receives

	size         *sizing.Sizes
	pinned       *Pinned
	pd           ibv.PD
	sweeper      sweeper
	flushBatches func()
}

// NewPools returns empty pools. flushBatches passes each [Batch] to [Pools.Flush].
func NewPools(size *sizing.Sizes, pinned *Pinned, flushBatches func()) *Pools {
	p := &Pools{size: size, pinned: pinned, flushBatches: flushBatches}
	p.Send.pools, p.Send.bufferSize, p.Send.maxLent = p, size.Stride(), size.SendBuffers/loanShare
	p.Recv.pools, p.Recv.bufferSize, p.Recv.maxLent = p, size.Stride(), size.Spare/loanShare
	p.Send.lead, p.Recv.lead = size.Lead, size.Lead
	p.Recv.access = ibv.AccessLocalWrite
	p.Slabs.pools, p.Slabs.bufferSize = p, sizing.Slab
	p.sweeper.sweep = p.shrink
	if size.SRQDepth > 0 {
		p.Receives = &sharedQueue{Pools: p}
	} else {
		p.Receives = ownQueues{p}
	}
	return p
}

// Open lets the pools register memory with pd, and posts the first receives.
// onEvent hears the SRQ, if there is one. Call Close even after an error.
func (p *Pools) Open(pd ibv.PD, onEvent func(ibv.Event)) error {
	p.pd = pd
	return p.Receives.start(onEvent)
}

// Close gives everything back, once no queue pair is left.
func (p *Pools) Close() {
	p.sweeper.stop()
	p.Receives.stop()
	p.Send.close()
	p.Recv.close()
	p.Slabs.close()
}

// Flush takes back the buffers that a batch has gathered.
func (p *Pools) Flush(batch *Batch) {
	if len(batch.spent) > 0 {
		p.Recv.Put(batch.spent...)
		batch.spent = batch.spent[:0]
	}
}

// shrink frees what the traffic no longer needs, and reports whether a later
// call might free more.
func (p *Pools) shrink() bool {
	if p.Recv.sparse.Load() {
		p.flushBatches()
	}
	more := p.Receives.shrink()
	more = p.Recv.shrink(p.size.SRQDepth) || more
	more = p.Send.shrink(sizing.ChunkBuffers) || more
	more = p.Slabs.shrink(0) || more
	return more || p.Send.Usage().InUse > 0
}
