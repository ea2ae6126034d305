package buffers

import (
	"sync"
	"sync/atomic"
	"time"
)

const sweepPeriod = time.Second

// A sweeper calls sweep a period after start, and again for as long as it
// returns true. So an idle device has no timer.
type sweeper struct {
	sweep   func() (again bool)
	pending atomic.Bool

	mu      sync.Mutex // held for a whole sweep
	stopped bool
	timer   atomic.Pointer[time.Timer]
}

// start may be called with any lock held.
func (s *sweeper) start() {
	if !s.pending.Load() && s.pending.CompareAndSwap(false, true) {
		s.timer.Store(time.AfterFunc(sweepPeriod, s.run))
	}
}

func (s *sweeper) run() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		return
	}
	if s.pending.Store(false); s.sweep() {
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
