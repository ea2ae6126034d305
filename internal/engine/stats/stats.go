// Package stats holds the engine's counters. Package rsock publishes them, and
// says what each one means.
package stats

// Counters are rsock.Counters.
type Counters struct {
	BytesSent, BytesReceived, SegmentsSent, SegmentsReceived uint64
	CreditStalls, WindowStalls, BufferStalls                 uint64
	UpdatesAlone, UpdatesPiggybacked                         uint64
	Completions, Wakeups, Probes, BytesSpilled               uint64
}

// Add adds o to c.
func (c *Counters) Add(o Counters) {
	c.BytesSent += o.BytesSent
	c.BytesReceived += o.BytesReceived
	c.SegmentsSent += o.SegmentsSent
	c.SegmentsReceived += o.SegmentsReceived
	c.CreditStalls += o.CreditStalls
	c.WindowStalls += o.WindowStalls
	c.BufferStalls += o.BufferStalls
	c.UpdatesAlone += o.UpdatesAlone
	c.UpdatesPiggybacked += o.UpdatesPiggybacked
	c.Completions += o.Completions
	c.Wakeups += o.Wakeups
	c.Probes += o.Probes
	c.BytesSpilled += o.BytesSpilled
}

// Usage is a pool's registered bytes, and those that are posted or hold data.
type Usage struct{ Bytes, InUse int }

// A Device is the sums behind rsock.DeviceStats.
type Device struct {
	Counters
	FailedCompletions     map[string]uint64
	Interrupts, SRQLimits uint64
	Conns, CQs            int
	SendPool, RecvPool    Usage
}

// ByName sums the devices of each name.
type ByName map[string]*Device

// Add adds a device to the sum for its name.
func (m ByName) Add(name string, d *Device) {
	sum := m[name]
	if sum == nil {
		sum = &Device{FailedCompletions: map[string]uint64{}}
		m[name] = sum
	}
	sum.Add(d.Counters)
	for status, n := range d.FailedCompletions {
		sum.FailedCompletions[status] += n
	}
	sum.Interrupts += d.Interrupts
	sum.SRQLimits += d.SRQLimits
	sum.Conns += d.Conns
	sum.CQs += d.CQs
	sum.SendPool = Usage{sum.SendPool.Bytes + d.SendPool.Bytes, sum.SendPool.InUse + d.SendPool.InUse}
	sum.RecvPool = Usage{sum.RecvPool.Bytes + d.RecvPool.Bytes, sum.RecvPool.InUse + d.RecvPool.InUse}
}
