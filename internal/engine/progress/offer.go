package progress

import "github.com/rsock-go/rnet/internal/leaf/yield"

const (
	// pollsPerOffer is about what an offer of the core costs.
	pollsPerOffer = 16
	// offersInARow is enough for a peer on this core to answer. The first are left
	// out while they have been in vain, but not those after each pollsPerRetry.
	offersInARow, pollsPerRetry = 2, 3 * shortPolls
)

// offerCore is a variable for tests.
var offerCore = yield.UnlessCrowded

// An offering is the offers of its core that one long spin makes.
type offering struct {
	// toPeer is how many are left of a row for a peer that may be queued on this core.
	toPeer int
	// toDevice asks for one at every poll: an emulated device's threads may need the
	// core at any time.
	toDevice bool
	// outcome is that of the last offer.
	outcome yield.Outcome
	// servedBefore is spinner.served as the spin began.
	servedBefore uint64
}

func (o *offering) due() bool { return o.toPeer > 0 || o.toDevice }

func (o *offering) offer() {
	if o.outcome = offerCore(); o.outcome == yield.Paused {
		o.toDevice = false
	}
}

// review follows the poll after an offer to the peer, and tells s how that went. It
// reports whether the spin should go on.
func (o *offering) review(s *spinner, w *Waiter) bool {
	o.toPeer--
	switch {
	case o.outcome == yield.Crowded, o.outcome == yield.Displaced && !w.brief.Load():
		// A sleep would have cost no more, and lets the kernel find another core.
		s.offers.missed()
		return false
	case o.outcome != yield.Paused && !w.Waiting():
		s.offers, s.served = history{}, o.servedBefore+1
	case o.toPeer == 0:
		s.offers.missed()
	}
	return true
}
