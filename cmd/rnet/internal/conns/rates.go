package conns

import (
	"math"
	"time"
)

// identity tells a connection from a later one with its addresses.
type identity struct {
	pid           int
	local, remote string
	started       int64
}

func (c *Conn) identity() identity { return identity{c.PID, c.Local, c.Remote, c.Started.UnixNano()} }

// AddRates gives each connection its rates since an earlier report, if that has its
// bytes or came before it.
func (r *Report) AddRates(earlier *Report) {
	r.hasRates = true
	known := make(map[identity]*Conn, len(earlier.Conns))
	for i := range earlier.Conns {
		known[earlier.Conns[i].identity()] = &earlier.Conns[i]
	}
	// The kernel dates a socket by its last tick.
	const tick = 10 * time.Millisecond
	unborn := &Conn{Written: new(uint64), Read: new(uint64), counted: earlier.Time}
	for i := range r.Conns {
		now := &r.Conns[i]
		before := known[now.identity()]
		if before == nil && now.Started.After(earlier.Time.Add(-tick)) {
			before = unborn
		}
		if before != nil {
			elapsed := now.counted.Sub(before.counted)
			now.WriteRate, now.ReadRate = rate(before.Written, now.Written, elapsed), rate(before.Read, now.Read, elapsed)
		}
	}
}

func rate(before, now *uint64, elapsed time.Duration) *float64 {
	if before == nil || now == nil || elapsed <= 0 {
		return nil
	}
	return new(math.Round(float64(*now-min(*before, *now)) / elapsed.Seconds()))
}
