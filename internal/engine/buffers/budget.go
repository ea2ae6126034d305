package buffers

import (
	"cmp"
	"fmt"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/sizing"
)

const (
	// MaxMemory stands in for an unlimited RLIMIT_MEMLOCK.
	MaxMemory = 4 << 30
	// DefaultUnreadLimit is that of [NewUnread].
	DefaultUnreadLimit = 512 << 20
)

// A Budget is a number of bytes that many holders draw on.
type Budget struct {
	limit int64
	used  atomic.Int64
}

// Take reserves n bytes if they fit.
func (b *Budget) Take(n int) bool { return b.TakeWithin(n, b.limit) }

// TakeWithin is Take under a lower limit.
func (b *Budget) TakeWithin(n int, limit int64) bool {
	for {
		used := b.used.Load()
		if n > 0 && used+int64(n) > limit {
			return false
		}
		if b.used.CompareAndSwap(used, used+int64(n)) {
			return true
		}
	}
}

// Charge counts n bytes that cannot be refused.
func (b *Budget) Charge(n int) { b.used.Add(int64(n)) }

// Give returns n bytes that were taken or charged.
func (b *Budget) Give(n int) { b.used.Add(-int64(n)) }

func (b *Budget) Limit() int64    { return b.limit }
func (b *Budget) Used() int64     { return b.used.Load() }
func (b *Budget) Left() int64     { return b.limit - b.Used() }
func (b *Budget) Spent() bool     { return b.Used() >= b.limit }
func (b *Budget) HalfTaken() bool { return b.Used() > b.limit/2 }

// Pinned is the budget for registered memory and the queues' rings, with the
// shares of it that queue pairs may take. Each share grows with the limit, and a
// queue pair's price does not, so a higher limit never admits fewer.
type Pinned struct {
	Budget
	// Admission pays for the least that each queue pair needs. What it leaves
	// covers the queues and first buffers that they share.
	Admission Budget
	// DeepQueues pays for send queues that are longer than the least.
	DeepQueues Budget
}

// NewPinned returns a budget of limit bytes. Zero means RLIMIT_MEMLOCK, less a
// little for what the libraries pin on their own, such as doorbell records.
func NewPinned(limit int64) *Pinned {
	if limit == 0 {
		limit = int64(min(memlockLimit(), MaxMemory))
		limit -= limit / 32
	}
	return &Pinned{Budget{limit: limit}, Budget{limit: limit - limit/8}, Budget{limit: limit / 32}}
}

// Pin takes n bytes, or says that the limit is in the way.
func (m *Pinned) Pin(n int) error {
	if m.Take(n) {
		return nil
	}
	return m.exceeded(m.Used(), n)
}

// Admit takes a queue pair's price from the share for Admission.
func (m *Pinned) Admit(price int) error {
	if m.Admission.Take(price) {
		return nil
	}
	return m.exceeded(m.limit-m.Admission.Left(), price)
}

func (m *Pinned) exceeded(used int64, n int) error {
	limit := fmt.Sprintf("registered memory (%d KiB of %d in use, %d more needed)", used>>10, m.limit>>10, n>>10)
	return &ibv.LimitError{Limit: limit, Remedy: sizing.MemoryRemedy, LockedMemory: true}
}

// Unread is the budgets for bytes that wait for their readers.
type Unread struct {
	// Blocks counts the ordinary memory that holds them.
	Blocks Budget
	// Grown and Stalled, each half of the limit, pay for what windows promise
	// beyond their first size. Stalled is for readers that have been seen not to read.
	Grown, Stalled Budget
}

// NewUnread returns the budgets for a limit, where zero means 512 MiB.
func NewUnread(limit int64) *Unread {
	limit = cmp.Or(limit, DefaultUnreadLimit)
	return &Unread{Budget{limit: limit}, Budget{limit: limit / 2}, Budget{limit: limit / 2}}
}
