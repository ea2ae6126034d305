package stream

import (
	"time"

	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/rsock/credits"
)

const (
	firstWindow = 256 << 10
	maxWindow   = 4 << 20
	minWindow   = 4 << 10
	// narrowWindow is all that a window reopens to while the stack's unread
	// bytes are over their limit.
	narrowWindow = 16 << 10
	// crowdedWindow lets the bytes of hundreds of busy connections fit in the buffers.
	crowdedWindow = 64 << 10

	// A window that has grown, or that holds the peer back, is reviewed every
	// reviewPeriod. It shrinks when idleReviews go by before half of it has been
	// used, or one review if half of a budget is taken.
	reviewPeriod, idleReviews = 50 * time.Millisecond, 20
	// A window is crowded out by crowdedSpills at one size. Fewer may be the doing of
	// stalled readers, whose buffers are taken back only once. The peer must then use it
	// up crowdedRounds times before it grows for speed again.
	crowdedSpills, crowdedRounds = 3, 255
	// refusedPeriod is how often a window that found no budget asks again.
	refusedPeriod = 2 * time.Second
)

// An inflow is whether more bytes may come for the program. It only moves forward.
type inflow uint8

const (
	inflowOpen inflow = iota
	// inflowDraining may still get what the peer has sent, and asks for no more.
	inflowDraining
	inflowFinished
	// inflowDiscarded has no reader.
	inflowDiscarded
)

// A window is how far the peer may send ahead of Read. It grows only when it has
// held the peer back: for speed if the reader keeps up, and otherwise to stand in
// for the kernel's buffers, on which programs that write before they read rely.
type window struct {
	credits.RecvWindow
	budgets *buffers.Unread
	size    int
	// grown is what it holds of the two budgets for windows, and stalled the
	// second one's part in that.
	grown, stalled int
	// carried counts the bytes that arrived since the size last changed, and
	// limiting says that the peer has run out of window meanwhile.
	carried  int
	limiting bool
	// retracting says that the peer has yet to answer a flagRetract.
	retracting bool
	fixed      bool
	inflow     inflow
	// spills counts up to crowdedSpills, and heldBack down from crowdedRounds.
	spills, heldBack uint8
	// firmShare is what a firm share lets be under way, in units of firstWindow, or zero.
	// Such shares divide the device evenly, which windows of different sizes would undo.
	firmShare uint8

	// read says that the program has read since the last review.
	read bool
	// timer has the stream call review.
	timer timer
	// idle counts the reviews since half of the window was last used, and trickle
	// the bytes that arrived meanwhile.
	idle, trickle int
}

func (w *window) init(budgets *buffers.Unread, readBuffer int) {
	if w.budgets, w.size = budgets, firstWindow; readBuffer > 0 {
		w.fix(readBuffer)
	}
}

func (w *window) fix(size int) {
	w.size, w.fixed = min(max(size, minWindow), credits.MaxWindow), true
}

// setFirmShare takes the bytes that a firm share lets be under way, or zero.
func (w *window) setFirmShare(bytes int) {
	w.firmShare = uint8((min(bytes, maxWindow) + firstWindow - 1) / firstWindow)
	if bytes > 0 && !w.fixed {
		w.size = max(w.size, firstWindow)
	}
}

// base is the part of the window that takes nothing from a budget.
func (w *window) base() int {
	if w.fixed {
		return max(w.size, firstWindow)
	}
	return firstWindow
}

// offer is the size to advertise now.
func (w *window) offer() int {
	if w.budgets.Blocks.Spent() {
		return min(w.size, narrowWindow)
	}
	return w.size
}

func (w *window) updateDue() bool { return w.inflow == inflowOpen && w.UpdateDue(w.offer()) }

func (w *window) mayGrow() bool { return !w.fixed && w.size < maxWindow && w.inflow == inflowOpen }

// peerWaitsForRead reports whether only growth or a Read can let the peer go on.
func (w *window) peerWaitsForRead() bool { return w.Promised() == 0 && w.mayGrow() && !w.updateDue() }

// arrived takes n bytes from the peer, while a Read is or is not under way.
func (w *window) arrived(n int, blocked, reading bool) error {
	if err := w.Arrived(n); err != nil {
		return err
	}
	w.carried, w.trickle = min(w.carried+n, w.size), min(w.trickle+n, w.size)
	full := w.Promised() == 0
	if (blocked || full) && w.carried >= w.size/2 {
		w.limiting = true
	}
	waits := full && w.peerWaitsForRead()
	if budget := &w.budgets.Grown; waits && !reading {
		// The reader may only be between calls. The next review will tell.
		w.grow(budget, budget.Limit()/2)
	}
	if waits || w.grown > 0 {
		w.reviewIn(reviewPeriod)
	}
	return nil
}

// consumed reopens the window by n bytes that the program took.
func (w *window) consumed(n int) {
	w.Consumed(n)
	w.read = true
	if w.limiting && w.Unread() <= w.size/2 && w.mayGrow() {
		w.limiting = false
		if w.heldBack > 0 {
			w.heldBack, w.carried = w.heldBack-1, 0
		} else if w.firmShare == 0 || w.size < int(w.firmShare)*firstWindow {
			w.grow(&w.budgets.Grown, w.budgets.Grown.Limit())
		}
	}
	if w.grown > 0 {
		w.trim()
		w.reviewIn(reviewPeriod)
	}
}

// spilledUnderReader undoes a step of growth if that goes on. The reader only waits
// for a core, so a wide window brings no speed, and costs a copy.
func (w *window) spilledUnderReader() {
	switch w.spills = min(w.spills+1, crowdedSpills); {
	case w.spills < crowdedSpills || w.fixed:
	case w.firmShare == 0:
		w.size, w.heldBack = max(w.size/4, crowdedWindow), crowdedRounds
	case w.size > firstWindow:
		w.size, w.heldBack, w.spills = max(w.size/4, firstWindow), crowdedRounds, 0
	default:
		w.spills = 0
	}
}

// grow makes the window four times as large, or else twice, unless more than
// most of the budget would then be taken.
func (w *window) grow(from *buffers.Budget, most int64) bool {
	for _, factor := range [...]int{4, 2} {
		size := min(factor*w.size, maxWindow)
		more := max(size-firstWindow-w.grown, 0)
		if w.budgets.Blocks.Spent() || !from.TakeWithin(more, most) {
			continue
		}
		w.size, w.grown = size, w.grown+more
		w.limiting, w.carried, w.idle, w.spills = false, 0, -1, 0
		if from == &w.budgets.Stalled {
			w.stalled += more
		}
		return true
	}
	return false
}

// trim gives back the budget that neither unread bytes nor a promise needs.
func (w *window) trim() {
	needed := w.Unread()
	switch w.inflow {
	case inflowOpen, inflowDraining:
		needed = max(needed+w.Expected(), w.size)
	case inflowDiscarded:
		needed = 0
	}
	if spare := w.grown - max(needed-w.base(), 0); spare > 0 {
		stalled := min(spare, w.stalled)
		w.budgets.Stalled.Give(stalled)
		w.budgets.Grown.Give(spare - stalled)
		w.grown, w.stalled = w.grown-spare, w.stalled-stalled
	}
}

// stop ends the window's growth and its updates.
func (w *window) stop(now inflow) {
	w.inflow = max(w.inflow, now)
	w.timer.stop()
	w.trim()
}

func (w *window) reviewIn(wait time.Duration) {
	if !w.timer.pending() && w.inflow == inflowOpen {
		w.timer.start(wait)
	}
}

// review grows a window whose reader has stopped, and shrinks one that is idle.
// It reports whether the peer must be sent flagRetract.
func (w *window) review() (retract bool) {
	if w.idle++; w.trickle >= w.size/2 {
		w.idle, w.trickle = 0, 0
	}
	read, stalled := w.read, &w.budgets.Stalled
	w.read = false
	scarce := w.budgets.Grown.HalfTaken() || w.stalled > 0 && stalled.HalfTaken()

	switch waits := w.peerWaitsForRead(); {
	case waits && !read && !w.grow(stalled, stalled.Limit()):
		w.reviewIn(refusedPeriod)
	case waits:
		w.idle = 0
		w.reviewIn(reviewPeriod)
	case w.grown == 0:
	case w.idle >= idleReviews || w.idle > 0 && scarce:
		retract = w.shrink()
	default:
		w.reviewIn(reviewPeriod)
	}
	w.trim()
	return retract
}

// shrink leaves the peer the room that it began with. The budget comes back once
// the peer has answered.
func (w *window) shrink() (retract bool) {
	if !w.fixed {
		w.size = min(w.size, w.Unread()+firstWindow)
	}
	w.limiting, w.carried, w.trickle = false, 0, 0
	retract = !w.retracting && w.Retract(w.base())
	w.retracting = w.retracting || retract
	return retract
}

// retracted takes the peer's word that it keeps to the lower limit.
func (w *window) retracted() {
	w.retracting = false
	w.Settle()
	if w.trim(); w.grown > 0 {
		w.reviewIn(reviewPeriod)
	}
}
