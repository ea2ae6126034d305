package negotiate

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// A path costs several wakeups, which a short connection never earns back. So a
// destination gets no offer once it has had briefRun connections in a row within
// a second, each closed within briefLife. One that lasts ends that, as does a pause.
// One dial in each briefLife still offers, in case the listener now forbids TCP.
const (
	briefRun  = 200
	briefLife = 100 * time.Millisecond
	// maxOpenDials bounds the connections whose end is awaited, for each destination.
	maxOpenDials = 256
)

var errBrief = errors.New("connections to this address have been too brief to repay a path")

// A habit is what dials to one address have shown.
type habit struct {
	// greeted says that rnet has answered there, and plain that nobody took a late offer.
	greeted, plain bool
	sharedHabit

	// open are the connections not yet seen closed, oldest first.
	open []openDial
	// letGo empties open after the last dial, so that a dropped connection is collected.
	letGo *time.Timer
	// run counts the brief ones since start, and hurried says that it has been long enough.
	run                  int
	start, last, sampled time.Time
	hurried              bool
}

type openDial struct {
	tcp *net.TCPConn
	at  time.Time
}

// habits holds at most maxRemembered.
type habits struct {
	mu    sync.Mutex
	table map[netip.AddrPort]*habit
}

// recall returns what is known of dst as a dial begins.
func (h *habits) recall(dst netip.AddrPort, now time.Time) (greeted, plain, hurried bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	known := h.table[dst]
	if known == nil {
		return false, false, false
	}
	hurried = known.review(now)
	return known.greeted, known.plain, hurried
}

// sharedOn returns the transport on which dst is known to be shared, or TCP.
func (h *habits) sharedOn(dst netip.AddrPort) Transport {
	h.mu.Lock()
	defer h.mu.Unlock()
	if known := h.table[dst]; known != nil {
		return known.shared
	}
	return TCP
}

// review reports whether the dial that begins now is to make no offer.
func (k *habit) review(now time.Time) (hurried bool) {
	for len(k.open) > 0 && now.Sub(k.open[0].at) <= briefLife && !isOpen(k.open[0].tcp) {
		k.open = slices.Delete(k.open, 0, 1)
		k.run++
	}
	switch {
	case now.Sub(k.last) > briefLife || len(k.open) > 0 && now.Sub(k.open[0].at) > briefLife:
		k.open, k.run, k.start, k.hurried = nil, 0, now, false
	case k.run >= briefRun:
		sample := k.hurried && now.Sub(k.sampled) >= briefLife
		if sample || !k.hurried {
			k.sampled = now
		}
		k.run, k.start, k.hurried = 0, now, true
		return !sample
	case now.Sub(k.start) > time.Second:
		k.run, k.start, k.hurried = 0, now, false
	}
	return k.hurried
}

// update changes what is known of dst.
func (h *habits) update(dst netip.AddrPort, change func(*habit)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.table[dst] == nil {
		h.table = withRoom(h.table)
		h.table[dst] = new(habit)
	}
	change(h.table[dst])
}

// noteDial notes a connection that could have done without a path.
func (h *habits) noteDial(dst netip.AddrPort, tcp *net.TCPConn, now time.Time) {
	h.update(dst, func(k *habit) {
		if k.start.IsZero() {
			k.start = now
		}
		if k.last = now; len(k.open) < maxOpenDials {
			k.open = append(k.open, openDial{tcp, now})
		}
		if k.letGo == nil {
			k.letGo = time.AfterFunc(2*briefLife, func() { h.letGo(k) })
		}
	})
}

func (h *habits) letGo(k *habit) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if left := briefLife - time.Since(k.last); left >= 0 {
		k.letGo.Reset(left + briefLife)
	} else {
		k.open, k.letGo = nil, nil
	}
}

// endRun notes a connection that could not have done without an offer.
func (h *habits) endRun(dst netip.AddrPort) {
	h.update(dst, func(k *habit) {
		*k = habit{greeted: k.greeted, plain: k.plain, sharedHabit: k.sharedHabit, letGo: k.letGo}
	})
}

func (h *habits) forget(dst netip.AddrPort) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.table, dst)
}

func isOpen(tcp *net.TCPConn) (open bool) {
	if tcp != nil {
		control(tcp, func(int) { open = true })
	}
	return open
}

// withRoom returns table with room for one entry more, at the cost of any other.
func withRoom[K comparable, V any](table map[K]V) map[K]V {
	if table == nil {
		return map[K]V{}
	}
	for key := range table {
		if len(table) < maxRemembered {
			break
		}
		delete(table, key)
	}
	return table
}
