// Package yield lets a spinning thread hand its core to the one it waits for.
// The kernel often queues a woken thread behind its waker, and a spin then
// delays the very answer that it polls for.
package yield

import (
	"sync/atomic"
	"time"
)

const (
	// slow is longer than a peer takes to answer and shorter than a time slice.
	slow = 500 * time.Microsecond
	// pauseFactor keeps the time lost to slow yields under a percent.
	pauseFactor  = 256
	longestPause = 10 * time.Second
)

var (
	began   = time.Now()
	process = guard{yield: Core, now: func() time.Duration { return time.Since(began) }}
)

// UnlessCrowded is Core while that has been cheap. It reports whether the core
// went to a busy thread, which kept it for a whole time slice.
func UnlessCrowded() (crowded bool) { return process.try() }

type guard struct {
	yield       func()
	now         func() time.Duration
	pausedUntil atomic.Int64
}

func (g *guard) try() (crowded bool) {
	start := g.now()
	if start < time.Duration(g.pausedUntil.Load()) {
		return false
	}
	g.yield()
	took := g.now() - start
	if took < slow {
		return false
	}
	g.pausedUntil.Store(int64(start + took + min(pauseFactor*took, longestPause)))
	return true
}
