package shm

import (
	"sync"
	"sync/atomic"
)

// An eventQueue holds calls of event handlers, so that they run in order and
// under no lock.
type eventQueue struct {
	pending atomic.Bool

	mu     sync.Mutex
	queue  []func()
	closed bool
}

func (n *eventQueue) add(call func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		go call()
		return
	}
	n.queue = append(n.queue, call)
	n.pending.Store(true)
}

func (n *eventQueue) deliver() {
	if !n.pending.Load() {
		return
	}
	n.mu.Lock()
	batch := n.queue
	n.queue = nil
	n.pending.Store(false)
	n.mu.Unlock()
	for _, call := range batch {
		call()
	}
}

// close delivers what is queued. Later events each get a goroutine.
func (n *eventQueue) close() {
	n.mu.Lock()
	n.closed = true
	n.mu.Unlock()
	n.deliver()
}
