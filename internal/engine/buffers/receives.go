package buffers

import (
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// Receives keeps receive buffers posted for a device's queue pairs. It does so
// on one shared receive queue (sharedqueue.go and shares.go), or on a queue for
// each (ownqueues.go). Nothing outside those files depends on which.
type Receives interface {
	// Offer returns the terms for a queue pair that is about to be made.
	Offer() Offer
	// Open returns the receives of qp, which was made on those terms. The first
	// go to the device with Post. batch is that of the QP's completion queue.
	// review takes the owner's lock and calls [ReceiveQueue.Review].
	Open(qp ibv.QP, offer Offer, batch *Batch, review func()) (ReceiveQueue, error)
	// Replenish is called before a CQ's completions are handled, with the number
	// of receives among them, and again afterwards with zero.
	Replenish(batch *Batch, receives int) error
	// Discard takes a completion whose queue pair is gone.
	Discard(batch *Batch, id uint64)

	start(onEvent func(ibv.Event)) error
	// shrink reports whether a later call might shrink it further.
	shrink() bool
	stop()
}

// An Offer is what a queue pair gets of the device's receives.
type Offer struct {
	// Credits is how many messages the peer may have under way.
	Credits int
	// SRQ and RecvDepth go in the ibv.QPConfig.
	SRQ       ibv.SRQ
	RecvDepth int
	// RNRRetry goes in the ibv.ConnParams. With none, every credit is sure of a
	// posted receive.
	RNRRetry uint8
}

// A ReceiveQueue is one queue pair's receives. Its calls must not overlap, and
// the first three belong to the handling of a completion.
type ReceiveQueue interface {
	// Take returns the buffer that a completion names, or nil if it is not this
	// queue's. The caller goes on to Recycle it, unless Keep allows otherwise.
	Take(id uint64) *Buffer
	// Keep reports whether the caller may keep b, to put it in the pool later.
	Keep(b *Buffer) bool
	// Recycle has b used for another receive.
	Recycle(b *Buffer)
	// Post must come before the credits for the receives taken are returned.
	Post() error
	// Close follows that of the queue pair.
	Close()

	// Share is how many of its credits the peer may use for data. Grow, Review
	// and Settle may change it, and Grip.
	Share() int
	// Grip is how strictly the share holds.
	Grip() wire.Grip
	// Grow says that the share has held the peer back.
	Grow()
	// Review lowers a share that is unused, or more than is fair.
	Review()
	// Settle says that the peer has seen a cut, and keeps to most from now on.
	Settle(most int)
	// Unbacked is how many of the device's queue pairs may find no receive.
	Unbacked() int
}

// A Batch gathers what the receives of one CQ have in common. Only whoever
// polls the CQ may use it.
type Batch struct {
	// spent are buffers on their way back to the pool.
	spent []*Buffer
	// burst counts receives since the CQ was last seen empty.
	burst int
}

// Drained notes that the CQ was seen empty.
func (b *Batch) Drained() { b.burst = 0 }
