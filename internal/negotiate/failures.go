package negotiate

import (
	"net/netip"
	"sync"
	"time"
)

const (
	maxRemembered = 4096
	firstBackoff  = 5 * time.Second
	maxBackoff    = 5 * time.Minute

	// A prompt failure costs little, and may end at any moment with a server's
	// restart. Only a run of them is remembered, and briefly.
	promptFailureRun     = 3
	promptFailureBackoff = time.Second
)

type destination struct {
	netns     uint64
	transport Transport
	addr      netip.AddrPort
	// device and port are those that the dialer asked for: another may work.
	device string
	port   int
}

// host stands for every port of the destination's address.
func (d destination) host() destination {
	d.addr = netip.AddrPortFrom(d.addr.Addr(), 0)
	return d
}

type failure struct {
	cause cause
	run   int // consecutive failures that were all slow or all prompt
	until time.Time
}

// failureMemory keeps dials away from destinations where a transport has failed.
type failureMemory struct {
	mu    sync.Mutex
	table map[destination]failure
}

func (c cause) slow() bool { return c.waited > 0 }

// standsFor reports whether a dial that would wait so long has little to gain over
// the one that failed. So an impatient dial never speaks for a patient one.
func (c cause) standsFor(wait time.Duration) bool { return !c.slow() || wait/2 <= c.waited }

// recall returns the failure that still keeps a dial with this wait away from dst.
func (m *failureMemory) recall(dst destination, wait time.Duration, now time.Time) (cause, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f := m.table[dst]
	f.cause.remembered = true
	return f.cause, now.Before(f.until) && f.cause.standsFor(wait)
}

// waitedFor returns how long the last dial to dst waited in vain.
func (m *failureMemory) waitedFor(dst destination) time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.table[dst].cause.waited
}

func (m *failureMemory) record(dst destination, c cause, now time.Time) {
	// Asking shm again takes microseconds. A shortage ends when a connection goes idle,
	// an IPsec policy may be one socket's, and a fault belongs to a pair of ports.
	if c.reason == ReasonFaulty || !c.slow() && (dst.transport == SHM || lacksRoom(c.err) || c.reason == ReasonNoMemory || c.reason == ReasonIPsec) {
		m.forget(dst)
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	f, known := m.table[dst]
	switch {
	case !known:
		m.makeRoom()
	case f.cause.slow() != c.slow(), !f.cause.standsFor(c.waited), now.Sub(f.until) > maxBackoff:
		f = failure{}
	case now.Before(f.until):
		return // dials that failed together count once
	}
	f.cause, f.until = c, now
	f.run++
	if c.slow() {
		f.until = now.Add(min(firstBackoff<<min(f.run-1, 16), maxBackoff))
	} else if f.run >= promptFailureRun {
		f.until = now.Add(promptFailureBackoff)
	}
	m.table[dst] = f
}

// makeRoom drops, from a full table, the first to expire among a few entries.
func (m *failureMemory) makeRoom() {
	if m.table == nil {
		m.table = map[destination]failure{}
	}
	if len(m.table) < maxRemembered {
		return
	}
	const sample = 8
	var victim destination
	seen := 0
	for dst, f := range m.table {
		if seen == 0 || f.until.Before(m.table[victim].until) {
			victim = dst
		}
		if seen++; seen == sample {
			break
		}
	}
	delete(m.table, victim)
}

func (m *failureMemory) forget(dst destination) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.table, dst)
}
