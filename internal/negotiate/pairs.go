package negotiate

import (
	"cmp"
	"net/netip"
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
	// maxTurn keeps a peer that does not answer from holding up the spreading to others.
	maxTurn = 500 * time.Millisecond
	// maxJoins bounds a process's attempts under way to one peer.
	maxJoins = 8
)

// A pair is a port of this host and one of a peer, by their addresses. A zero
// local leaves the choice to the routes.
type pair struct{ local, remote netip.Addr }

func pairOf(s *stream.Stream) pair {
	return pair{addrPortOf(s.Names().Local).Addr(), addrPortOf(s.Names().Remote).Addr()}
}

type pairState struct {
	// proven says that it has passed the check since it last failed.
	proven bool
	// trying says that one connection is finding out whether it works.
	trying   bool
	shunned  anchor.Backoff
	failedAt time.Time
	// fault is what the check found, if that was the last failure.
	fault error
}

// pairs is what a process knows of its ways through the fabric. It holds at most maxRemembered.
type pairs struct {
	mu    sync.Mutex
	table map[pair]*pairState
	// load counts the connections that use, or are about to use, each address.
	load  map[netip.Addr]int
	joins map[netip.Addr]chan struct{}
	// turnEnds is when the turn to spread lapses.
	turnEnds time.Time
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
		s.proven, s.failedAt = true, time.Time{}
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

// takeTurn lets one connection at a time look for less load. One that is changing pairs
// counts on both, and others would follow it until the load had tipped over.
func (p *pairs) takeTurn(now time.Time) (end func(), ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now.Before(p.turnEnds) {
		return nil, false
	}
	lapses := now.Add(maxTurn)
	p.turnEnds = lapses
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.turnEnds.Equal(lapses) {
			p.turnEnds = time.Time{}
		}
	}, true
}

// A choice is a pair to try now, or else a time to wait, or neither.
type choice struct {
	pair pair
	try  bool
	wait time.Duration
	// trial says that the others wait for the outcome.
	trial bool
}

// choose picks among candidates, the earlier of two that are as good. For a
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
	// Pairs in doubt take turns, after the others. One that always came first could
	// spend every ticket, if only its answers are lost.
	doubted := func(key pair) time.Time {
		if s := p.state(key); now.Sub(s.failedAt) < doubtTime {
			return s.failedAt
		}
		return time.Time{}
	}
	better := func(a, b pair) bool { return cmp.Or(doubted(a).Compare(doubted(b)), load(a)-load(b)) < 0 }
	for _, key := range candidates {
		s := p.state(key)
		wait := s.shunned.Until().Sub(now)
		switch {
		case spreading && (load(key) >= load(current) || now.Sub(s.failedAt) < doubtTime):
		case wait > 0 || s.trying && !spreading:
			if wait = max(wait, trialWait); c.wait == 0 || wait < c.wait {
				c.wait = wait
			}
		case !c.try || better(key, c.pair):
			c.pair, c.try = key, true
		}
	}
	if !c.try {
		return c
	}
	s := p.state(c.pair)
	if s.trying {
		return choice{wait: trialWait}
	}
	s.trying = !s.proven
	p.countLocked(c.pair, 1)
	return choice{pair: c.pair, try: true, trial: s.trying}
}

// release ends what choose began.
func (p *pairs) release(c choice) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.countLocked(c.pair, -1); c.trial {
		p.state(c.pair).trying = false
	}
}

// joinsTo has an entry for each attempt at a later path to a peer. A peer that
// does not answer holds up no other.
func (p *pairs) joinsTo(peer netip.Addr) chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.joins[peer] == nil {
		p.joins = withRoom(p.joins)
		p.joins[peer] = make(chan struct{}, maxJoins)
	}
	return p.joins[peer]
}
