package rsock

import (
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// Oversleep does to a waiting Close what a long pause of the process would: its
// timer fires before anything else has run.
func (c *Conn) Oversleep() {
	c.mu.Lock()
	c.phaseDeadline.when = time.Now()
	c.mu.Unlock()
	c.checkDeadlines()
}

// FailThenDisconnect has a send fail, and the disconnect come before any call wakes.
func (c *Conn) FailThenDisconnect(status ibv.Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.completionFailed(&ibv.Completion{ID: sendBit, Status: status})
	c.fail(&ibv.EventError{Event: ibv.Event{Type: ibv.EventDisconnected}})
}

// SetSpinTime is Config.SpinTime for an idle connection.
func (c *Conn) SetSpinTime(d time.Duration) { c.spinLimit = spinLimitFor(d) }

const PollsPerSleep = pollsPerSleep

var (
	MaxSpinners = maxSpinners
	Spinners    = &spinners
	PollsAwake  = &pollsAwake
)

// GrownWindows and UnreadMemory are what the stack's budgets have in use.
func (s *Stack) GrownWindows() int64 { return s.grown.used.Load() + s.stalled.used.Load() }
func (s *Stack) UnreadMemory() int64 { return s.unread.used.Load() }

// BlockBytes is the ordinary memory that holds the unread bytes.
func (c *Conn) BlockBytes() (total int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.inbox.pieces {
		if p.block != nil {
			total += len(p.block.bytes)
		}
	}
	return total
}

// Locked reports whether the lock that the dispatch of completions needs is held.
func (c *Conn) Locked() bool {
	if c.mu.TryLock() {
		c.mu.Unlock()
		return false
	}
	return true
}

// CopyingUnlocked takes that lock, and reports whether a Read is copying meanwhile.
func (c *Conn) CopyingUnlocked() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	pool := &c.device.receives
	pool.mu.Lock()
	defer pool.mu.Unlock()
	return c.reading && pool.lent > 0
}
