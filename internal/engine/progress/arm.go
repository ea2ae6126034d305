package progress

import (
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/cpushare"
)

const (
	// ArmDelay is how long arming is put off after a spin has succeeded.
	ArmDelay = time.Millisecond
	// SoloStreak is how many spins in a row must succeed, with no other call
	// woken, before those that sleep are taken to be idle.
	SoloStreak = 64
	// emulatedArmDelay is what ArmDelay doubles up to while nobody is urgent. The
	// timer's thread takes a core from those of an emulated device.
	emulatedArmDelay = 8 * ArmDelay
)

// EnsureWatched arms the CQ, unless somebody will see the next completion soon
// enough. The caller holds no handler's lock.
func (p *Poller) EnsureWatched() {
	if p.watched() {
		return
	}
	p.token.Lock()
	defer p.token.Unlock()
	// Arming says nothing of the completions that were there before.
	if p.arm() && !p.pollRounds() {
		p.cq.Wake()
	}
}

func (p *Poller) watched() bool {
	delay := time.Duration(p.armDelay.Load())
	return delay > 0 && (p.urgent.Load() == 0 || delay == ArmDelay && (p.streak.Load() >= SoloStreak || p.flood.on.Load())) ||
		p.armed.Load() || p.spinning.Load()
}

// arm reports whether it has armed the CQ. The caller holds the token.
func (p *Poller) arm() bool {
	// The flag goes up first: run may clear it as soon as the CQ is armed.
	if p.dead || p.armed.Swap(true) {
		return false
	}
	if err := p.cq.Arm(); err != nil {
		p.fail(err)
	}
	return !p.dead
}

// AddUrgent asks for completions to be seen at once, until RemoveUrgent. The
// caller must go on to call EnsureWatched.
func (p *Poller) AddUrgent() {
	p.urgent.Add(1)
	if !p.stirred.Load() {
		p.stirred.Store(true)
	}
	if p.flood.copying.Load() == 0 && !p.spinning.Load() {
		p.flood.end()
	}
	p.endStreak()
}

// RemoveUrgent undoes AddUrgent.
func (p *Poller) RemoveUrgent() { p.urgent.Add(-1) }

func (p *Poller) endStreak() {
	if p.streak.Load() != 0 {
		p.streak.Store(0)
	}
}

// extendStreak follows a spin that has succeeded.
func (p *Poller) extendStreak(policy *SpinPolicy) {
	if p.streak.Load() < SoloStreak {
		p.streak.Add(1)
		longest := ArmDelay
		if policy.emulated {
			longest = emulatedArmDelay
		}
		p.maxArmDelay.Store(int64(longest))
	}
	p.delayArming()
}

func (p *Poller) delayArming() {
	if !p.attended.Load() {
		p.attended.Store(true)
	}
	if p.armDelay.Load() == 0 && p.armDelay.CompareAndSwap(0, int64(ArmDelay)) {
		p.armTimer.start(ArmDelay)
	}
}

func (p *Poller) endArmDelay() {
	if p.attended.Swap(false) {
		delay := ArmDelay
		if !p.stirred.Swap(false) && p.urgent.Load() == 0 {
			delay = min(2*time.Duration(p.armDelay.Load()), time.Duration(p.maxArmDelay.Load()))
		}
		p.armDelay.Store(int64(delay))
		p.armTimer.start(delay)
		defer cpushare.Process.Refresh() // for calls that never sleep
	} else {
		p.flood.end()
		p.armDelay.Store(0)
	}
	p.EnsureWatched()
}

// A closableTimer stays stopped once it is closed. Calls still copy what they have
// received after their CQ has gone.
type closableTimer struct {
	mu sync.Mutex
	// timer is nil after close.
	timer *time.Timer
}

func (t *closableTimer) init(fire func()) {
	t.timer = time.AfterFunc(time.Hour, fire)
	t.timer.Stop()
}

func (t *closableTimer) start(d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.timer != nil {
		t.timer.Reset(d)
	}
}

func (t *closableTimer) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.timer != nil {
		t.timer.Stop()
		t.timer = nil
	}
}
