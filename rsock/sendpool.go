package rsock

import (
	"sync"
	"time"
)

// stuckTime is how long writers queue for a buffer, with none coming back,
// before they conclude that stalled peers hold them all.
const stuckTime = 200 * time.Millisecond

// A sendPool shares a device's send buffers fairly. When they run out, each
// that comes back goes to the connection that has waited longest.
type sendPool struct {
	pool

	mu      sync.Mutex
	waiting []*stream
	// returned says that a buffer came back since the watchdog last looked.
	returned bool
	// stuck lets writers trickle their bytes in short messages until one does.
	stuck    bool
	watchdog *time.Timer
}

func (p *sendPool) open() error {
	first, err := p.get(nil, 1, chunkBuffers)
	p.put(first...)
	return err
}

// take returns a free buffer, or nil.
func (p *sendPool) take() *buffer {
	p.device.sweeper.start()
	return p.getOne(p.device.size.sendBuffers)
}

// takeOrQueue returns a free buffer. Failing that, it either reports that the
// pool is stuck or promises c a call of offerBuffer.
func (p *sendPool) takeOrQueue(c *stream) (b *buffer, stuck bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if b = p.take(); b != nil || p.stuck {
		return b, b == nil
	}
	p.waiting = append(p.waiting, c)
	if p.watchdog == nil {
		p.returned = false
		p.watchdog = time.AfterFunc(stuckTime, p.checkProgress)
	}
	return nil, false
}

func (p *sendPool) release(b *buffer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.returned, p.stuck = true, false
	if len(p.waiting) == 0 {
		p.put(b)
		return
	}
	next := p.waiting[0]
	p.waiting[0], p.waiting = nil, p.waiting[1:]
	// The caller holds another connection's lock.
	go next.offerBuffer(b)
}

func (p *sendPool) checkProgress() {
	p.mu.Lock()
	if p.returned && len(p.waiting) > 0 {
		p.returned = false
		p.watchdog.Reset(stuckTime)
		p.mu.Unlock()
		return
	}
	waiting := p.waiting
	p.waiting, p.watchdog, p.stuck = nil, nil, len(waiting) > 0
	p.mu.Unlock()
	for _, c := range waiting {
		c.offerBuffer(nil)
	}
}

func (p *sendPool) close() {
	p.mu.Lock()
	p.waiting = nil
	if p.watchdog != nil {
		p.watchdog.Stop()
	}
	p.mu.Unlock()
	p.pool.close()
}
