package progress

import (
	"runtime"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/cpushare"
	"github.com/rsock-go/rnet/internal/leaf/yield"
)

// A spin has two parts. The short one only polls, for somewhat longer than a peer
// that is running needs to answer. The long one watches the clock, and begins by
// offering its core to a peer that may be queued behind it (offer.go).
const (
	shortPolls = 1024
	// pollsPerClock is how many polls go by between readings of the clock.
	pollsPerClock = 16
	// pollsPerTurn is how many go by before other goroutines get a turn. The
	// answer often needs one that is queued behind the spinner, as net/http's
	// reader needs its writer.
	pollsPerTurn = 128
	// Once offers have brought eagerAfter answers in a row, the short part is skipped,
	// but for one spin in eagerProbe: the peer may have a core of its own by then.
	eagerAfter, eagerProbe = 8, 32
)

// A spinEnd is why a spin has stopped.
type spinEnd uint8

const (
	// spinWoke has woken its own call, or another that wants this core.
	spinWoke spinEnd = iota
	spinTimedOut
	spinRationed
)

// A spinner is the state of whichever call spins on a CQ.
type spinner struct {
	// wakes is the poller's count, as last seen.
	wakes uint64
	// served counts the spins in a row whose answer an offer has brought.
	served uint64
	offers history
}

// spin polls on w's behalf for as long as that is likely to succeed, and reports
// whether w was woken. If not, the caller must call EnsureWatched.
func (p *Poller) spin(w *Waiter, policy *SpinPolicy) bool {
	if policy.time <= 0 || w.spins.skip() || !p.startSpinning(policy.cpu.Share()) {
		p.TryPoll()
		return !w.Waiting()
	}
	short := shortPolls
	if served := p.spinner.served; served >= eagerAfter && served%eagerProbe != 0 || policy.emulated {
		short = 1
	} else if policy.time < defaultSpinTime {
		short = int(min(pollsPerClock, policy.time))
	}
	p.spinner.wakes = p.wakes.Load()
	end, polls := spinWoke, 1
	for ; ; polls++ {
		if p.token.TryLock() { // TryPoll, without its frame
			p.poll()
			p.token.Unlock()
		}
		if !w.Waiting() || p.wakes.Load() != p.spinner.wakes && p.stopsForOther(w) {
			if polls > 1 {
				p.spinner.served = 0
			}
			break
		}
		if polls == short {
			polls, end = p.spinLong(w, policy, polls)
			break
		}
		if polls%pollsPerTurn == 0 {
			p.giveTurn(policy)
		}
	}
	if policy.cpu.Share().Processors == 1 {
		pollsAwake.Add(int64(polls))
	}
	woken := !w.Waiting()
	switch {
	case end == spinRationed: // says nothing of the peer
	case end == spinTimedOut, !woken && w.brief.Load() && p.flood.on.Load(): // the flood polls for it
		w.spins.missed()
	case woken:
		w.spins.succeeded()
		p.extendStreak(policy)
	}
	spinners.Add(-1)
	p.spinning.Store(false)
	if woken {
		p.EnsureWatched()
	}
	return woken
}

// startSpinning admits one spinner to a CQ, and the share's number to the process.
func (p *Poller) startSpinning(share *cpushare.Share) bool {
	if p.spinning.Load() || share.Processors == 1 && pollsAwake.Load() >= pollsPerSleep {
		return false
	}
	if n := spinners.Add(1); n > 1 && n > maxSpinners(share) || !p.spinning.CompareAndSwap(false, true) {
		spinners.Add(-1)
		return false
	}
	return true
}

// spinLong goes on from done polls. It returns the cost of the whole spin, in polls.
func (p *Poller) spinLong(w *Waiter, policy *SpinPolicy, done int) (cost int, end spinEnd) {
	s, start, share := &p.spinner, time.Now(), policy.cpu.Share()
	offers := offering{toDevice: policy.emulated, servedBefore: s.served}
	s.served = 0
	if policy.rationed(share, start) {
		return done, spinRationed
	}
	defer policy.charge(share, start)

	if policy.peerSharesCores && !s.offers.skip() {
		offers.toPeer = offersInARow
	}
	cost, nextTurn := done, done+pollsPerTurn
	// No poll takes under a nanosecond. This bound is for a clock that stands still.
	for polls := done + 1; polls < int(policy.time); polls++ {
		if policy.peerSharesCores && polls%pollsPerRetry == 0 {
			offers.toPeer = offersInARow
		}
		if offers.due() {
			offers.offer()
			cost += pollsPerOffer
		}
		p.TryPoll()
		cost++
		if offers.toPeer > 0 && !offers.review(s, w) {
			return cost, spinTimedOut
		}
		if !w.Waiting() || p.wakes.Load() != s.wakes && p.stopsForOther(w) {
			return cost, spinWoke
		}
		if cost >= nextTurn {
			nextTurn = cost + pollsPerTurn
			p.giveTurn(policy)
		}
		if polls%pollsPerClock == 0 && policy.usedUp(start, cost) {
			break
		}
	}
	return cost, spinTimedOut
}

// stopsForOther follows the waking of another call, and reports whether the spinner
// should leave it the processor. A flood's spinner only lets a brief call pass.
func (p *Poller) stopsForOther(w *Waiter) bool {
	if !p.flood.on.Load() || w.brief.Load() || !p.hurried.Swap(false) {
		return true
	}
	p.spinner.wakes = p.wakes.Load()
	p.stepAside(yield.Processor)
	return false
}

// giveTurn lets other goroutines run. Gosched also keeps a second thread looking for
// work, which spares them its wakeup, but only pays where that thread has a core.
func (p *Poller) giveTurn(policy *SpinPolicy) {
	if share := policy.cpu.Share(); policy.emulated || share.Quota > 0 || share.Cores == 1 || p.flood.on.Load() {
		p.stepAside(yield.Processor)
	} else {
		p.stepAside(runtime.Gosched)
	}
}

// stepAside has long calls poll meanwhile, since one may keep the processor.
func (p *Poller) stepAside(turn func()) {
	p.away.Store(true)
	turn()
	p.away.Store(false)
}
