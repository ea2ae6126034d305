// Package yield lets a spinner make way for whatever it waits for. The kernel
// often queues a woken thread behind its waker, as Go does a goroutine, and a spin
// then delays the very answer that it polls for.
package yield

import (
	"sync/atomic"
	"time"
)

const (
	// brief is what a peer takes to answer, and slow is shorter than a time slice.
	brief, slow = 40 * time.Microsecond, 500 * time.Microsecond
	// Slow yields run up a debt, each by at most maxCharge, so that one hiccup of
	// the machine pauses nothing. Quick ones pay off a quarter of their time.
	maxCharge, maxDebt = 2 * time.Millisecond, 8 * time.Millisecond
	// Each pause in a row is twice as long, so a busy moment such as a program's start
	// is soon forgotten. The last keeps the time lost to slow yields under a percent.
	maxDoublings = 8
	longestPause = 10 * time.Second
)

var (
	began   = time.Now()
	process = guard{yield: core, now: func() time.Duration { return time.Since(began) }}
)

// An Outcome is what came of an offer of the core.
type Outcome uint8

const (
	// Yielded had the core back soon.
	Yielded Outcome = iota
	// Displaced lost it for longer than a sleep would have cost.
	Displaced
	// Crowded lost it to a busy thread for a whole time slice.
	Crowded
	// Paused made no offer, since too many were Crowded.
	Paused
)

// UnlessCrowded is core while that has mostly been cheap.
func UnlessCrowded() Outcome { return process.try() }

// A guard's numbers are estimates, so callers may overwrite each other's.
type guard struct {
	yield                        func()
	now                          func() time.Duration
	debt, doublings, pausedUntil atomic.Int64
}

func (g *guard) try() Outcome {
	start := g.now()
	if start < time.Duration(g.pausedUntil.Load()) {
		return Paused
	}
	g.yield()
	took, debt := g.now()-start, time.Duration(g.debt.Load())
	if took < slow {
		if debt > 0 {
			g.debt.Store(int64(debt - took/4))
		} else if g.doublings.Load() != 0 {
			g.doublings.Store(0)
		}
		if took > brief {
			return Displaced
		}
		return Yielded
	}
	if debt += min(took, maxCharge); debt > maxDebt {
		doublings := min(g.doublings.Load()+1, maxDoublings)
		g.doublings.Store(doublings)
		g.pausedUntil.Store(int64(start + took + min(took<<doublings, longestPause)))
	}
	g.debt.Store(int64(min(debt, maxDebt)))
	return Crowded
}
