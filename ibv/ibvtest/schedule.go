package ibvtest

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// A schedule runs tasks at their time, with the fabric locked.
type schedule struct {
	mu      *sync.Mutex
	start   time.Time
	tasks   []task // the earliest last
	timer   *time.Timer
	stopped bool
}

type task struct {
	at  time.Duration // since start
	run func()
}

func (s *schedule) after(delay time.Duration, run func()) {
	if s.stopped {
		return
	}
	at := time.Since(s.start) + delay
	i, _ := slices.BinarySearchFunc(s.tasks, at, func(t task, at time.Duration) int { return cmp.Compare(at, t.at) })
	s.tasks = slices.Insert(s.tasks, i, task{at, run})
	switch {
	case s.timer == nil:
		s.timer = time.AfterFunc(delay, s.runDue)
	case i == len(s.tasks)-1:
		s.timer.Reset(delay)
	}
}

func (s *schedule) earliest() task { return s.tasks[len(s.tasks)-1] }

func (s *schedule) runDue() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for now := time.Since(s.start); len(s.tasks) > 0 && s.earliest().at <= now; {
		s.runNext()
	}
	if len(s.tasks) > 0 {
		s.timer.Reset(s.earliest().at - time.Since(s.start))
	}
}

// runNext runs the earliest task, due or not.
func (s *schedule) runNext() {
	next := s.earliest()
	s.tasks = slices.Delete(s.tasks, len(s.tasks)-1, len(s.tasks))
	next.run()
}

func (s *schedule) stop() {
	s.stopped, s.tasks = true, nil
	if s.timer != nil {
		s.timer.Stop()
	}
}

// later runs a task after a random delay, or now on a fabric without delay.
func (f *Fabric) later(run func()) {
	if !f.delayed {
		run()
		return
	}
	// Most delays are short and a few long, so that one task often overtakes
	// a whole chain of others. None is zero, which in a bubble would run beside
	// the program.
	f.wire.after(max(1, time.Duration(f.rand.Int64N(int64(f.cfg.MaxDelay)+1)>>f.rand.IntN(6))), run)
}

// inOrder is later for tasks that must not overtake others of the same line.
func (f *Fabric) inOrder(line *fifo[func()], run func()) {
	if !f.delayed {
		run()
		return
	}
	line.push(run)
	f.later(func() { line.pop()() })
}

// chance is true once in n times, and never on a fabric without delay.
func (f *Fabric) chance(n int) bool { return f.delayed && f.rand.IntN(n) == 0 }

// maybeRunEarly sometimes runs delayed tasks early. A synctest clock stands still
// while the program runs, so nothing else could happen between two of its calls.
func (f *Fabric) maybeRunEarly(oneIn int) {
	if !f.chance(oneIn) {
		return
	}
	for n := 1 + f.rand.IntN(6); n > 0 && len(f.wire.tasks) > 0; n-- {
		f.wire.runNext()
	}
}
