package queuepair

import (
	"context"
	"sync"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/stats"
)

// A State only moves forward. Any of them may be followed by Draining.
type State uint8

const (
	// Connecting takes messages, and may not yet send.
	Connecting State = iota
	// Open sends and receives.
	Open
	// Draining posts nothing more, and takes in what has already arrived.
	Draining
	// Ended has had its last message, and its cause is final.
	Ended
)

// An Owner uses a queue pair. All calls but the last come with the lock held.
type Owner interface {
	// OnMessage gets a message that lies in b. Unless it has been allowed to
	// [QueuePair.Keep] b, it is done with both when it returns. An error ends the
	// connection as the peer's fault.
	OnMessage(message []byte, b *buffers.Buffer) (kept bool, err error)
	// OnCompletions follows each run of completions. delivered says that sends
	// of data were among them.
	OnCompletions(delivered bool)
	// OnShare says that [QueuePair.Share] may have changed of itself.
	OnShare()
	// OnPortDown says that nothing passes for now. The queue pair goes on trying.
	OnPortDown()
	// OnDraining comes as the state becomes Draining, from within any call.
	OnDraining()
	// OnEnded comes as it becomes Ended. The owner gives back its buffers.
	OnEnded()
	// OnReleased comes once the device has everything back.
	OnReleased()
}

// A QueuePair is one reliable connection. It must not be copied.
type QueuePair struct {
	// Fixed by Create.
	mu       *progress.Mutex
	owner    Owner
	endpoint ibv.Endpoint
	device   *device
	cq       *completionQueue
	reserved reservation
	// serial tells this QP's sends from those of an earlier one with its number.
	serial uint32
	port   int
	// querying keeps the QP from closing while Query asks the device about it.
	querying sync.Mutex

	cause failure.Cause
	state State
	// discarding drops every later message, since one before it was lost or bad.
	discarding bool
	// urgent says that the poller counts this QP as such.
	urgent bool
	// stalled says that the device counts this QP against its peer's host.
	stalled bool
	num     uint32
	// qp is nil before it is made and after it is closed.
	qp       ibv.QP
	sends    sendQueue
	receives buffers.ReceiveQueue
	// cancelSetup is set until EndSetup, which the teardown waits for.
	cancelSetup context.CancelFunc
	// disconnected, if set, is closed by the next event. The teardown waits for it.
	disconnected chan struct{}

	// Counts is for the owner to add to as well. The device keeps it in the end.
	Counts stats.Counters
}

// These need no lock.

func (q *QueuePair) Owner() Owner             { return q.owner }
func (q *QueuePair) Endpoint() ibv.Endpoint   { return q.endpoint }
func (q *QueuePair) Device() ibv.Device       { return q.device.dev }
func (q *QueuePair) Port() int                { return q.port }
func (q *QueuePair) Attr() *ibv.DeviceAttr    { return &q.device.attr }
func (q *QueuePair) Sizes() *sizing.Sizes     { return &q.device.size }
func (q *QueuePair) Pools() *buffers.Pools    { return q.device.pools }
func (q *QueuePair) Poller() *progress.Poller { return q.cq.Poller }

// Peer is the process at the other end, as far as the device knows it.
func (q *QueuePair) Peer() ibv.Process {
	if local, ok := q.device.dev.(ibv.LocalDevice); ok {
		return local.Peer()
	}
	return ibv.Process{UID: -1}
}

// Credits is how many messages the peer may have under way.
func (q *QueuePair) Credits() int { return q.reserved.receives.Credits }

// CatchUp handles the completions that wait in the CQ. Call it without the lock.
func (q *QueuePair) CatchUp() { q.cq.catchUp() }

func (q *QueuePair) State() State { return q.state }

// Cause is why the connection has ended, from Draining on.
func (q *QueuePair) Cause() *failure.Cause { return &q.cause }

// SetUrgent says whether the owner needs completions at once though no call of
// its own waits for them. After true, call the poller's EnsureWatched without the lock.
func (q *QueuePair) SetUrgent(urgent bool) {
	switch {
	case urgent == q.urgent:
	case urgent:
		q.cq.AddUrgent()
	default:
		q.cq.RemoveUrgent()
	}
	q.urgent = urgent
}

// MarkStalled notes that the peer has left a Close waiting in vain.
func (q *QueuePair) MarkStalled() {
	q.stalled = true
	q.device.countStalled(q.reserved.peerHost, 1)
}

// PeerHostStalled reports whether any queue pair to the same host is so marked.
func (q *QueuePair) PeerHostStalled() bool { return q.device.hasStalled(q.reserved.peerHost) }

// Query returns the QP's number, and what the device can say of it. Call it
// without the lock, which it does not hold while it asks.
func (q *QueuePair) Query() (num uint32, attr ibv.QPAttr) {
	q.querying.Lock()
	defer q.querying.Unlock()
	q.mu.Lock()
	num = q.num
	qp, ok := q.qp.(ibv.QueryableQP)
	q.mu.Unlock()
	if ok {
		if answer, err := qp.Query(); err == nil {
			attr = answer
		}
	}
	return num, attr
}
