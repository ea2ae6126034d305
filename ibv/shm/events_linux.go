package shm

import (
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
)

// A pendingEvent is an event on its way to a handler.
type pendingEvent struct {
	handler func(ibv.Event)
	event   ibv.Event
	// orphan, if set, has lost its peer. Its sends fail once the handler has run.
	orphan *qp
}

// An eventQueue holds events, so that handlers run in order and under no lock.
type eventQueue struct {
	pending atomic.Bool
	// spare belongs to the link's goroutine.
	spare []pendingEvent

	mu     sync.Mutex
	queue  []pendingEvent
	closed bool
}

func (n *eventQueue) add(item pendingEvent) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		go item.deliver()
		return
	}
	n.queue = append(n.queue, item)
	n.pending.Store(true)
}

func (n *eventQueue) deliver() {
	if !n.pending.Load() {
		return
	}
	n.mu.Lock()
	batch := n.queue
	n.queue = n.spare[:0]
	n.pending.Store(false)
	n.mu.Unlock()
	for _, item := range batch {
		item.deliver()
	}
	clear(batch)
	n.spare = batch
}

// close delivers what is queued. Later events each get a goroutine.
func (n *eventQueue) close() {
	n.mu.Lock()
	n.closed = true
	n.mu.Unlock()
	n.deliver()
}

func (item pendingEvent) deliver() {
	if item.handler != nil {
		item.handler(item.event)
	}
	if item.orphan != nil {
		item.orphan.orphan()
	}
}
