// Package cpushare follows how much CPU the process has. All of it can change
// while the process runs.
package cpushare

import (
	"math"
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
var Process = NewGauge((&meter{quota: quota}).measure)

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

// A meter keeps to the last quota that it knew while it cannot read another.
type meter struct {
	quota func() (limit float64, known bool)
	// last holds the bits of that quota.
	last atomic.Uint64
}

func (m *meter) measure() Share {
	if limit, known := m.quota(); known {
		m.last.Store(math.Float64bits(limit))
	}
	share := Share{Processors: runtime.GOMAXPROCS(0), Cores: cores()}
	if limit := math.Float64frombits(m.last.Load()); limit < float64(share.Cores) {
		share.Quota = limit
	}
	return share
}
