package buffers

import (
	"sync"
	"time"
)

// stuckTime is how long writers queue for a buffer, with none coming back,
// before they conclude that stalled peers hold them all.
const stuckTime = 200 * time.Millisecond

// A SendPool shares a device's send buffers fairly. When they run out, each
// that comes back goes to the writer that has waited longest.
type SendPool struct {
	Pool

	mu      sync.Mutex
	waiting []func(*Buffer)
	// returned says that a buffer came back since the watchdog last ran.
	returned bool
	// stuck lets writers trickle their bytes in short messages until one does.
	stuck    bool
	watchdog *time.Timer
}

// Reserve registers the first buffers, so that a writer can always get one.
func (p *SendPool) Reserve() error {
	b, err := p.Get()
	if err == nil {
		p.Put(b)
	}
	return err
}

// Take returns a free buffer, or nil.
func (p *SendPool) Take() *Buffer {
	var one [1]*Buffer
	p.pools.sweeper.start()
	_, _ = p.get(one[:0], 1, p.pools.size.SendBuffers)
	return one[0]
}

// TakeOrQueue returns a free buffer. Failing that, it either reports that the
// pool is stuck or promises one call of offer, on another goroutine: with a
// buffer, or with nil if the pool has become stuck.
func (p *SendPool) TakeOrQueue(offer func(*Buffer)) (b *Buffer, stuck bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if b = p.Take(); b != nil || p.stuck {
		return b, b == nil
	}
	p.waiting = append(p.waiting, offer)
	if p.watchdog == nil {
		p.returned = false
		p.watchdog = time.AfterFunc(stuckTime, p.checkProgress)
	}
	return nil, false
}

// Share gives b a second owner until Unshare, unless the pool has its share of
// buffers on loan. The two may let go in either order.
func (p *SendPool) Share(b *Buffer) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	b.shared = p.Lend(b)
	return b.shared
}

// Unshare is the second owner's Put.
func (p *SendPool) Unshare(b *Buffer) {
	p.EndLoan(b)
	p.Put(b)
}

// Put takes a buffer back, for the first writer in the queue if there is one.
func (p *SendPool) Put(b *Buffer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if b.shared {
		b.shared = false
		return
	}
	p.returned, p.stuck = true, false
	if len(p.waiting) == 0 {
		p.Pool.Put(b)
		return
	}
	offer := p.waiting[0]
	p.waiting[0], p.waiting = nil, p.waiting[1:]
	go offer(b) // the caller holds another writer's lock
}

func (p *SendPool) checkProgress() {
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
	for _, offer := range waiting {
		offer(nil)
	}
}

func (p *SendPool) close() {
	p.mu.Lock()
	p.waiting = nil
	if p.watchdog != nil {
		p.watchdog.Stop()
	}
	p.mu.Unlock()
	p.Pool.close()
}
