package progress

import (
	"sync"

	"github.com/rsock-go/rnet/ibv"
)

// A Handler takes the completions of one queue pair, in order.
type Handler interface {
	// Complete must not keep run, or call anything of the poller's that polls.
	Complete(run []ibv.Completion)
}

// An Owner is told what concerns the CQ as a whole. As for a Handler, the calls
// come one at a time.
type Owner interface {
	// Polled sees each batch before the handlers do. wasEmpty says that the CQ
	// has been seen empty since the last one.
	Polled(batch []ibv.Completion, wasEmpty bool)
	// Unclaimed takes the completions of a queue pair that has no handler.
	Unclaimed(run []ibv.Completion)
	// Dispatched follows each batch.
	Dispatched()
	// Failed says that the CQ is dead.
	Failed(err error)
}

// A Mutex is a lock that a Handler shares with calls that take it again and
// again. Go would let such a call keep the whole CQ waiting.
type Mutex struct {
	sync.Mutex
	// next is held by whoever is next in turn.
	next sync.Mutex
}

// LockInTurn is Lock, but never ahead of another caller of LockInTurn.
func (m *Mutex) LockInTurn() {
	m.next.Lock()
	m.Lock()
	m.next.Unlock()
}

// Register sends h the completions of a queue pair.
func (p *Poller) Register(qp uint32, h Handler) {
	p.handlersMu.Lock()
	defer p.handlersMu.Unlock()
	p.handlers[qp] = h
}

// Unregister must come before the QP closes and its number is used again. The
// caller holds no handler's lock.
func (p *Poller) Unregister(qp uint32) {
	p.token.Lock()
	defer p.token.Unlock()
	p.handlersMu.Lock()
	defer p.handlersMu.Unlock()
	delete(p.handlers, qp)
	p.last = nil
}

// poll dispatches one batch and returns its size. Each queue pair gets its run of
// completions in one call. The caller holds the token.
func (p *Poller) poll() int {
	if p.dead {
		return 0
	}
	n, err := p.cq.Poll(p.completions[:])
	if err != nil {
		p.fail(err)
		return 0
	}
	wasEmpty := p.wasEmpty
	if p.wasEmpty = n < BatchSize; n == 0 {
		return 0
	}
	batch := p.completions[:n]
	p.owner.Polled(batch, wasEmpty)
	for len(batch) > 0 {
		run := firstRun(batch)
		if h := p.handler(run[0].QP); h != nil {
			h.Complete(run)
		} else {
			p.owner.Unclaimed(run)
		}
		batch = batch[len(run):]
	}
	p.owner.Dispatched()
	return n
}

// firstRun returns the leading completions that are of one queue pair.
func firstRun(batch []ibv.Completion) []ibv.Completion {
	n := 1
	for n < len(batch) && batch[n].QP == batch[0].QP {
		n++
	}
	return batch[:n]
}

func (p *Poller) handler(qp uint32) Handler {
	if p.last == nil || p.lastQP != qp {
		p.handlersMu.RLock()
		p.last, p.lastQP = p.handlers[qp], qp
		p.handlersMu.RUnlock()
	}
	return p.last
}
