// Package cpushare follows how much CPU the process has. All of it can change
// while the process runs.
package cpushare

import (
	"runtime"
	"sync/atomic"
	"time"
)

// maxAge is how long a reading is kept. Go reads its own limits as often.
const maxAge = time.Second

// A Share is what the process may use.
type Share struct {
	// Processors is GOMAXPROCS, and Cores how many the process may run on.
	Processors, Cores int
	// Quota is its cgroup's limit in cores, or zero if that does not bind.
	Quota float64
}

// A Gauge keeps a recent reading.
type Gauge struct {
	read   func() Share
	latest atomic.Pointer[Share]
	// due is when the next reading is, counted from began.
	due atomic.Int64
}

var began = time.Now()

// Process is the gauge of this process.
var Process = NewGauge(measure)

// NewGauge returns a gauge that gets its readings from read.
func NewGauge(read func() Share) *Gauge { return &Gauge{read: read} }

// Share returns the latest reading, which callers must not change. Refresh must
// have been called before.
func (g *Gauge) Share() *Share { return g.latest.Load() }

// Refresh takes a new reading if the latest is old. No timer does so, since an
// idle process has no use for one.
func (g *Gauge) Refresh() {
	now, due := time.Since(began), g.due.Load()
	if g.latest.Load() == nil || int64(now) >= due && g.due.CompareAndSwap(due, int64(now+maxAge)) {
		share := g.read()
		g.latest.Store(&share)
	}
}

func measure() Share {
	share := Share{Processors: runtime.GOMAXPROCS(0), Cores: cores()}
	if quota := quota(); quota < float64(share.Cores) {
		share.Quota = quota
	}
	return share
}
