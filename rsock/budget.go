package rsock

import (
	"fmt"
	"sync/atomic"
)

// maxDefaultMemory stands in for an unlimited RLIMIT_MEMLOCK.
const maxDefaultMemory = 4 << 30

// A budget is a number of bytes that many connections draw on.
type budget struct {
	limit int64
	used  atomic.Int64
}

// take reserves n bytes if they fit.
func (b *budget) take(n int) bool { return b.takeWithin(n, b.limit) }

// takeWithin is take under a lower limit.
func (b *budget) takeWithin(n int, limit int64) bool {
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

// charge counts n bytes that cannot be refused.
func (b *budget) charge(n int) { b.used.Add(int64(n)) }

func (b *budget) give(n int) { b.used.Add(-int64(n)) }

func (b *budget) spent() bool { return b.used.Load() >= b.limit }

func (b *budget) halfTaken() bool { return b.used.Load() > b.limit/2 }

func (b *budget) left() int64 { return b.limit - b.used.Load() }

// A memoryBudget is registered memory and the queues' rings, with the shares of
// it that connections may take. Each share grows with the limit, and a
// connection's price against it does not, so a higher limit never admits fewer.
type memoryBudget struct {
	budget
	// conns pays for the least that each connection needs. What it leaves covers
	// the queues and first buffers that they share, whose sizes rise in steps.
	conns budget
	// deep pays for send queues that are longer than the least.
	deep budget
}

func (m *memoryBudget) setLimit(limit int64) {
	m.limit, m.conns.limit, m.deep.limit = limit, limit-limit/8, limit/32
}

// pin takes n bytes of the budget for registered memory.
func (m *memoryBudget) pin(n int) error {
	if m.take(n) {
		return nil
	}
	return m.exceeded(m.used.Load(), n)
}

// admit takes a connection's price, of which the rest of the budget is no help.
func (m *memoryBudget) admit(price int) error {
	if m.conns.take(price) {
		return nil
	}
	return m.exceeded(m.limit-m.conns.left(), price)
}

func (m *memoryBudget) exceeded(used int64, n int) error {
	limit := fmt.Sprintf("registered memory (%d KiB of %d in use, %d more needed)", used>>10, m.limit>>10, n>>10)
	return &LimitError{Limit: limit, Remedy: memoryRemedy}
}

// defaultMemoryLimit leaves a little of RLIMIT_MEMLOCK for what the libraries
// pin on their own, such as doorbell records.
func defaultMemoryLimit() int64 {
	limit := int64(min(memlockLimit(), maxDefaultMemory))
	return limit - limit/32
}
