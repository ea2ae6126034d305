package progress

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/cpushare"
)

const (
	// defaultSpinTime is about what a sleep and a wakeup cost.
	defaultSpinTime = 100 * time.Microsecond
	// emulatedSpinPolls outlasts the kernel threads that stand in for an adapter,
	// however slow the machine is. More would keep the program's own threads waiting.
	emulatedSpinPolls = 1 << 12
	// maxMisses makes an attempt that never succeeds take one chance in 256.
	maxMisses = 10
	// pollsPerSleep is how many polls go by, with GOMAXPROCS=1, before a call must
	// sleep. Go looks at its other sockets when a processor is idle, or else every 10 ms.
	pollsPerSleep = 1 << 14
	// Long spins may use a quotaShare of a CPU quota, averaged over rationPeriod.
	quotaShare, rationPeriod = 0.1, 100 * time.Millisecond
	// maxOwed is more than spins can run up under the least quota, of 0.001 cores.
	maxOwed = 3 * time.Second
)

var (
	// spinners counts the goroutines that spin in this process.
	spinners atomic.Int32
	// pollsAwake counts their polls since a call last slept, with GOMAXPROCS=1.
	pollsAwake atomic.Int64
	// rationedUntil is when the quota will have made up for the long spins so far.
	rationedUntil atomic.Int64
)

// A SpinPolicy decides whether a blocked call polls before it sleeps, for how
// long, and whom it makes way for. The zero value never spins.
type SpinPolicy struct {
	time time.Duration
	cpu  *cpushare.Gauge
	// chosen says that the program has set the time, so no quota shortens it.
	chosen bool
	// These are as in ibv.DeviceAttr.
	emulated, peerSharesCores bool
}

// NewSpinPolicy returns the policy for a spinTime, where zero means the default
// and a negative one never spins.
func NewSpinPolicy(spinTime time.Duration, attr *ibv.DeviceAttr, cpu *cpushare.Gauge) SpinPolicy {
	if spinTime < 0 {
		return SpinPolicy{}
	}
	cpu.Refresh()
	s := SpinPolicy{time: spinTime, cpu: cpu, chosen: spinTime > 0, emulated: attr.Emulated, peerSharesCores: attr.PeerSharesCores}
	if !s.chosen {
		s.time = defaultSpinTime
	}
	return s
}

// usedUp reports whether a spin that began at start, and has cost so many polls, is over.
func (s *SpinPolicy) usedUp(start time.Time, polls int) bool {
	return (s.chosen || !s.emulated || polls >= emulatedSpinPolls) && time.Since(start) > s.time
}

// maxSpinners is one for every two cores, and one for a process with less.
func maxSpinners(share *cpushare.Share) int32 {
	cores := min(share.Processors, share.Cores)
	if share.Quota > 0 {
		cores = min(cores, int(math.Ceil(share.Quota)))
	}
	return int32(max(cores/2, 1))
}

// rationed reports whether long spins have had their share of the quota.
func (s *SpinPolicy) rationed(share *cpushare.Share, now time.Time) bool {
	return share.Quota > 0 && !s.chosen && owed(now) > rationPeriod
}

// charge counts a long spin against the quota.
func (s *SpinPolicy) charge(share *cpushare.Share, start time.Time) {
	if share.Quota > 0 && !s.chosen {
		cost := float64(min(time.Since(start), 2*s.time)) / (quotaShare * share.Quota)
		rationedUntil.Store(start.Add(owed(start) + time.Duration(cost)).UnixNano())
	}
}

// owed is how long the quota still needs to make up for long spins. More than maxOwed
// comes of a clock that was set back, or of a synctest bubble's, and counts as nothing.
func owed(now time.Time) time.Duration {
	if left := time.Duration(rationedUntil.Load() - now.UnixNano()); left > 0 && left <= maxOwed {
		return left
	}
	return 0
}

func (s *SpinPolicy) noteSleep() {
	if s.cpu == nil {
		return
	}
	if s.cpu.Refresh(); pollsAwake.Load() != 0 {
		pollsAwake.Store(0)
	}
}

// A history makes an attempt ever rarer while it is in vain.
type history struct {
	// misses is how badly it has gone, and skips how many chances are still to pass.
	misses uint8
	skips  uint16
}

func (h *history) skip() bool {
	if h.skips == 0 {
		return false
	}
	h.skips--
	return true
}

func (h *history) missed() {
	h.misses = min(h.misses+2, maxMisses)
	h.skips = 1<<h.misses>>2 - 1
}

func (h *history) succeeded() { h.misses -= min(h.misses, 1) }
