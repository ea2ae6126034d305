package rsock

import (
	"sync"
	"sync/atomic"
	"time"
)

const sweepPeriod = time.Second

// A sweeper gives back the memory that a device's traffic no longer needs. It
// runs only while there may be some.
type sweeper struct {
	device  *device
	pending atomic.Bool

	mu      sync.Mutex // held for a whole sweep
	stopped bool
	timer   atomic.Pointer[time.Timer]
}

// start may be called with any lock held.
func (s *sweeper) start() {
	if !s.pending.Load() && s.pending.CompareAndSwap(false, true) {
		s.timer.Store(time.AfterFunc(sweepPeriod, s.sweep))
	}
}

func (s *sweeper) sweep() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		return
	}
	s.pending.Store(false)
	d := s.device
	more := d.shared != nil && d.shared.relax()
	more = d.receives.shrink(d.size.srqDepth) || more
	more = d.sends.shrink(chunkBuffers) || more
	more = d.slabs.shrink(0) || more
	if _, sending := d.sends.usage(); more || sending > 0 {
		s.start()
	}
}

func (s *sweeper) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	s.pending.Store(true)
	if timer := s.timer.Load(); timer != nil {
		timer.Stop()
	}
}
