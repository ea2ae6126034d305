package rsock

import "github.com/rsock-go/rnet/ibv"

// sendBit marks the id of a send, since a failed completion has no opcode. The
// rest of it is the connection's serial number over the request's ring.ID.
const sendBit = 1 << 63

// poll takes one batch of completions to their connections and returns its
// size. The caller holds the token.
func (p *poller) poll() int {
	if p.dead {
		return 0
	}
	n, err := p.cq.Poll(p.completions[:])
	if err != nil {
		p.fail(err)
		return 0
	}
	if n > 0 {
		batch := p.completions[:n]
		p.replenish(batch)
		p.dispatch(batch)
		p.returnSpent(refillBatch)
	}
	if n < pollBatch {
		p.burst = 0
	}
	return n
}

// replenish replaces the batch's receives before their credits go back.
func (p *poller) replenish(batch []ibv.Completion) {
	q := p.device.shared
	if q == nil {
		return
	}
	received := 0
	for i := range batch {
		if batch[i].ID&sendBit == 0 {
			received++
		}
	}
	// Not every device has the limit event, and a long run says as much.
	if p.burst += received; p.burst > 4*p.device.size.srqDepth {
		p.burst = 0
		q.ranLow.Store(true)
	}
	if received > 0 && q.taken(received) {
		p.refill()
	}
}

func (p *poller) refill() {
	p.returnSpent(1)
	if err := p.device.shared.refill(); err != nil {
		go p.device.fail(&ibv.EventError{Event: ibv.Event{Type: ibv.EventSRQError, Cause: err}})
	}
}

// returnSpent gives the pool its buffers once there are enough to be worth its
// lock.
func (p *poller) returnSpent(atLeast int) {
	if len(p.spent) >= atLeast {
		p.device.receives.put(p.spent...)
		p.spent = p.spent[:0]
		p.device.sweeper.start()
	}
}

// dispatch hands each connection its run of completions under one lock.
func (p *poller) dispatch(batch []ibv.Completion) {
	for len(batch) > 0 {
		n := 1
		for n < len(batch) && batch[n].QP == batch[0].QP {
			n++
		}
		if c := p.find(batch[0].QP); c != nil {
			c.complete(batch[:n])
		} else {
			p.discard(batch[:n])
		}
		batch = batch[n:]
	}
	// When the pool is at its limit, this batch's buffers are all there is.
	if q := p.device.shared; q != nil && q.refillDue() {
		p.refill()
	}
}

func (p *poller) find(qp uint32) *stream {
	if p.last == nil || p.last.qpNum != qp {
		p.connsMu.RLock()
		p.last = p.conns[qp]
		p.connsMu.RUnlock()
	}
	return p.last
}

// discard takes back the SRQ's buffers from a connection that is gone.
func (p *poller) discard(run []ibv.Completion) {
	for i := range run {
		if p.device.shared == nil || run[i].ID&sendBit != 0 {
			continue
		}
		if b := p.device.receives.lookup(run[i].ID); b != nil {
			p.spent = append(p.spent, b)
		}
	}
}
