package progress

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/guarded"
	"github.com/rsock-go/rnet/internal/leaf/yield"
)

// floodPieces within floodTime make a flood.
const floodPieces, floodTime = 64, time.Millisecond

// A flood is long calls that follow each other without a pause. They poll between
// their pieces, so an armed CQ would only cost an interrupt for each. There is none
// on a CQ where no spin has ever succeeded. The arm timer runs during a flood, and
// ends one that has dried up.
type flood struct {
	on atomic.Bool
	// copying counts the calls that are in Copy.
	copying atomic.Int32
	// pieces counts those since the time in since, while there is no flood.
	pieces atomic.Int32
	since  atomic.Int64
}

// begins counts a piece, and reports whether it has started a flood.
func (f *flood) begins() bool {
	if f.pieces.Add(1)%floodPieces != 0 {
		return false
	}
	now := time.Now().UnixNano()
	if uint64(now-f.since.Swap(now)) > uint64(floodTime) { // or the clock was set back
		return false
	}
	f.on.Store(true)
	return true
}

func (f *flood) end() {
	if f.on.Load() {
		f.on.Store(false)
	}
}

// Copy is guarded.Copy for a piece of a long call, followed by Tend.
func (p *Poller) Copy(into, from []byte) (n int, ok bool) {
	p.flood.copying.Add(1)
	n, ok = guarded.Copy(into, from)
	p.Tend()
	p.flood.copying.Add(-1)
	return n, ok
}

// Tend is for a long call to make between its pieces, without any handler's lock.
// On busy cores nobody else may get to poll, or to run the calls that are woken.
func (p *Poller) Tend() {
	if p.flood.on.Load() || p.maxArmDelay.Load() > 0 && p.flood.begins() {
		p.delayArming()
	}
	if p.urgent.Load() == 0 && !p.away.Load() {
		return
	}
	p.TryPoll()
	if !p.hurried.Load() || !p.hurried.Swap(false) {
		return
	}
	if p.away.Load() {
		runtime.Gosched() // which reaches a spinner that has called it too
	} else {
		yield.Processor()
	}
}

// ExpectAnswer says that a sleeping call is not idle, since its connection has just
// sent. If it reports true, the caller must go on to EnsureWatched.
func (p *Poller) ExpectAnswer() bool {
	if !p.flood.on.Load() && p.streak.Load() < SoloStreak {
		return false
	}
	p.flood.end()
	p.endStreak()
	return true
}
