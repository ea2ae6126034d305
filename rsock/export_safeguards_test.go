package rsock

import "time"

const (
	SoloStreak  = soloStreak
	CoverPeriod = coverPeriod
)

// SpinFor is SetSpinTime whatever the number of cores. A bubble's clock stands
// still, so there a spin ends after one poll for each nanosecond.
func (c *Conn) SpinFor(d time.Duration) {
	c.spinLimit = spinLimitFor(d)
	c.poller.maxSpinners, c.poller.soleProcessor = 1, false
}

// DispatchWaits reports whether completions are next in line for the connection's lock.
func (c *Conn) DispatchWaits() bool {
	if c.handoff.TryLock() {
		c.handoff.Unlock()
		return false
	}
	return true
}

// StalledWindows is the part of GrownWindows that readers who had stopped took.
func (s *Stack) StalledWindows() int64 { return s.stalled.used.Load() }
