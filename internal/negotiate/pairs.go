package negotiate

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

const (
	// doubtTime is how long a pair that has failed is left out of dials and of spreading.
	doubtTime = time.Minute
	// trialWait is how long others wait while one connection tries a pair.
	trialWait = 250 * time.Millisecond
	// worthWaiting is how long a connection would rather wait than try a hopeless pair,
	// which would keep it for a whole timeout.
	worthWaiting = time.Second
	// maxMisses is how many attempts fail in a row before a hopeless pair has its turn.
	maxMisses = 2
)

// A pair is a port of this host and one of a peer, by their addresses. A zero
// local leaves the choice to the routes.
type pair struct{ local, remote netip.Addr }

func pairOf(s *stream.Stream) pair {
	return pair{addrPortOf(s.Names().Local).Addr(), addrPortOf(s.Names().Remote).Addr()}
}

type pairState struct {
	// proven says that it has passed the check since it last failed, and worked that it ever has.
	proven, worked bool
	// trying says that one connection is finding out whether it works.
	trying   bool
	shunned  anchor.Backoff
	failedAt time.Time
	// fault is what the check found, if that was the last failure.
	fault error
	// misses counts the failed attempts since a hopeless pair's turn, of the routes that start with this pair.
	misses int
}

// pairs is what a process knows of its ways through the fabric. It holds at most maxRemembered.
type pairs struct {
	mu    sync.Mutex
	table map[pair]*pairState
	// load counts the connections that use, or are about to use, each address.
	load map[netip.Addr]int
}

func (p *pairs) state(key pair) *pairState {
	if p.table[key] == nil {
		p.table = withRoom(p.table)
		p.table[key] = new(pairState)
	}
	return p.table[key]
}

func (p *pairs) proven(key pair) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state(key).proven
}

// recentFault returns what the check has lately found wrong, or nil.
func (p *pairs) recentFault(key pair, now time.Time) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s := p.state(key); now.Sub(s.failedAt) < doubtTime {
		return s.fault
	}
	return nil
}

// noteCheck takes the outcome of the checked transfers.
func (p *pairs) noteCheck(key pair, fault error, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.state(key)
	if s.fault = fault; fault != nil {
		s.fail(now)
	} else {
		s.proven, s.worked, s.failedAt = true, true, time.Time{}
	}
}

func (s *pairState) fail(now time.Time) {
	s.proven, s.failedAt = false, now
	s.shunned.Fail(now)
}

func (p *pairs) noteFailure(key pair, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.state(key).fail(now)
}

// count adds n connections to the load of a pair's two ports.
func (p *pairs) count(key pair, n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.countLocked(key, n)
}

func (p *pairs) countLocked(key pair, n int) {
	if p.load == nil {
		p.load = map[netip.Addr]int{}
	}
	for _, addr := range [...]netip.Addr{key.local, key.remote} {
		if p.load[addr] += n; p.load[addr] == 0 {
			delete(p.load, addr)
		}
	}
}

// A choice is a pair to try now, or else a time to wait, or neither.
type choice struct {
	pair pair
	try  bool
	wait time.Duration
	// trial says that the others wait for the outcome.
	trial bool
	// hopeless says that the pair is, and first is the route's own.
	hopeless bool
	first    pair
}

// choose picks among candidates, of which the first is the dial's own. For a
// connection that works on current it picks only a pair with less load. The
// caller passes what it tries to release.
func (p *pairs) choose(candidates []pair, current pair, now time.Time) (c choice) {
	p.mu.Lock()
	defer p.mu.Unlock()
	spreading := current != pair{}
	if spreading {
		p.countLocked(current, -1)
		defer p.countLocked(current, 1)
	}
	load := func(key pair) int { return p.load[key.local] + p.load[key.remote] }
	// Pairs in doubt take turns, after the others. One that has failed and never
	// worked probably leads nowhere. It is tried while the rest are shunned or all keep failing.
	const inDoubt = 1
	hopeless, misses := 2, p.state(candidates[0]).misses
	if misses >= maxMisses && !slices.ContainsFunc(candidates, func(key pair) bool { return p.state(key).failedAt.IsZero() }) {
		hopeless = -1
	}
	rank := func(key pair) (class int, failedAt time.Time) {
		switch s := p.state(key); {
		case !s.worked && !s.failedAt.IsZero() && key != candidates[0]:
			return hopeless, s.failedAt
		case now.Sub(s.failedAt) < doubtTime,
			misses > 0 && !s.failedAt.IsZero(): // a round of timeouts may outlast doubtTime
			return inDoubt, s.failedAt
		}
		return 0, time.Time{}
	}
	// A dead port has the least load, and a timeout for each of its pairs. So after a
	// miss, the ports of the pairs in doubt come last.
	doubts := map[netip.Addr]int{}
	for _, key := range candidates {
		if class, _ := rank(key); class == inDoubt && misses > 0 {
			doubts[key.local]++
			doubts[key.remote]++
		}
	}
	doubt := func(key pair) int { return doubts[key.local] + doubts[key.remote] }
	better := func(a, b pair) bool {
		classA, failedA := rank(a)
		classB, failedB := rank(b)
		return cmp.Or(classA-classB, failedA.Compare(failedB), doubt(a)-doubt(b), load(a)-load(b)) < 0
	}
	hopefulSoon := false
	for _, key := range candidates {
		s := p.state(key)
		wait := s.shunned.Until().Sub(now)
		switch {
		case spreading && (load(key) >= load(current) || now.Sub(s.failedAt) < doubtTime):
		case wait > 0 || s.trying && !spreading:
			if wait = max(wait, trialWait); c.wait == 0 || wait < c.wait {
				c.wait = wait
			}
			hopefulSoon = hopefulSoon || s.worked && wait <= worthWaiting
		case !c.try || better(key, c.pair):
			c.pair, c.try = key, true
		}
	}
	if !c.try {
		return c
	}
	s := p.state(c.pair)
	class, _ := rank(c.pair)
	if s.trying || class == hopeless && hopeless > 0 && hopefulSoon {
		return choice{wait: trialWait}
	}
	s.trying = !s.proven
	p.countLocked(c.pair, 1)
	return choice{pair: c.pair, try: true, trial: s.trying, hopeless: class == hopeless, first: candidates[0]}
}

// release ends what choose began.
func (p *pairs) release(c choice, failed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if first := p.state(c.first); failed && !c.hopeless {
		first.misses++
	} else {
		first.misses = 0
	}
	if p.countLocked(c.pair, -1); c.trial {
		p.state(c.pair).trying = false
	}
}
