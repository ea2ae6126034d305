package shm

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/ration"
)

const (
	sweepPeriod = time.Second
	// A sweep is light if its traffic has touched less than a lightShare of the link's
	// memory. With any traffic at all, it takes more memory than lightMemory.
	lightShare, lightMemory = 8, 128 << 10
	// lightSweeps in a row bring a trim. A page costs microseconds to get back.
	lightSweeps = 3
	// touchOverhead is about what a message touches beyond its own bytes.
	touchOverhead = 8 << 10
	// firstStep is the traffic after which a link's memory is first measured again.
	firstStep = 256 << 10
	// maxRegrowth is what trims may take from a busy link, before TCP counts as the faster.
	maxRegrowth = 32 << 20
)

// A sweeper gives back what a link's traffic no longer needs. An idle link has no timer.
type sweeper struct {
	// pending says that the timer runs.
	pending atomic.Bool
	timer   *time.Timer
	// economizing follows growth past the share of memory.
	economizing errand

	mu sync.Mutex
	// messages and touched are the link's totals at the last sweep.
	messages, touched uint64
	// light counts such sweeps in a row.
	light int
	// forced is what keepToBudget has taken since a sweep found no more than forcedAtSweep.
	forced, forcedAtSweep int64
}

// A meter counts the memory that one direction's messages touch. It belongs to that
// direction's lock.
type meter struct {
	touched uint64
	// At next, the link is stirred and measured. The steps double while it does not
	// grow, so a busy link soon stops paying for that.
	next, step uint64
	// charged is the part of ration.Memory for the region that the messages go to.
	charged atomic.Int64
}

func (l *link) initSweeper() {
	s := &l.sweeper
	s.economizing.init(func() { l.withResources(l.keepToBudget) })
	s.timer = time.AfterFunc(time.Hour, func() { l.withResources(l.sweep) })
	s.timer.Stop()
}

// count notes messages, and is inlined.
func (l *link) count(m *meter, messages, bytes uint64) {
	if m.touched += messages*touchOverhead + bytes; m.touched > m.next {
		l.passStep(m)
	}
}

// passStep does its work in the sender's or the reader's own call. A goroutine would wait
// its turn behind every busy connection, and each of those can touch megabytes in its own.
func (l *link) passStep(m *meter) {
	grew := m.step > 0 && l.chargeStep(m) > 0
	if l.stir(); grew {
		m.step = 0
		l.widths.resting.Store(false)
		l.checkGrowth()
	}
	m.step = max(2*m.step, firstStep)
	m.next = m.touched + m.step
}

// checkGrowth holds a lock that comes after mu.
func (l *link) checkGrowth() {
	if ration.Memory.FarOver() && l.mu.TryLock() {
		l.endUnlessNeeded(refusedMemoryShare)
		l.mu.Unlock()
	}
	if ration.Memory.Over() {
		l.sweeper.economizing.kick()
	}
}

// stir has the link swept.
func (l *link) stir() {
	if s := &l.sweeper; !s.pending.Load() && !s.pending.Swap(true) {
		s.timer.Reset(l.provider.sweepPeriod)
	}
}

// readMeters returns the link's totals. The next message in either direction stirs it.
func (l *link) readMeters() (messages, touched uint64) {
	l.tx.mu.Lock()
	defer l.tx.mu.Unlock()
	l.rx.mu.Lock()
	defer l.rx.mu.Unlock()
	for _, m := range []*meter{&l.tx.meter, &l.rx.meter} {
		m.next, m.step, touched = 0, 0, touched+m.touched
	}
	return l.tx.sent + l.rx.head.Load(), touched
}

func (l *link) sweep() {
	s := &l.sweeper
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pending.Store(false)
	messages, touched := l.readMeters()
	messages, s.messages = messages-s.messages, messages
	touched, s.touched = touched-s.touched, touched

	if s.forced == s.forcedAtSweep {
		s.forced = 0
	}
	s.forcedAtSweep = s.forced

	l.cqBell.forgetWakes()
	if messages < busyWakes {
		l.dropWires()
	}
	l.narrow()
	before := l.Memory()
	resident := l.measure()
	switch {
	case touched == 0 || resident > lightMemory && touched < uint64(resident)/lightShare:
		s.light++
	case messages < messageSlots && touched <= messages*(touchOverhead+slotPayload):
		// Streams that fall idle take back their grants in such messages.
		s.light = min(s.light, lightSweeps-1)
	default:
		s.light = 0
	}
	l.own.slotsTaken.Store(l.rx.head.Load())
	trims := s.light >= lightSweeps
	if l.widths.resting.Store(trims); trims {
		l.trim()
		l.handBack()
		resident = l.measure()
	}
	// A ring brings a sweep at the peer, which is charged for the same pages.
	if resident < before || trims && l.awaitsTrim() {
		l.peerControl.ring()
	}
	if messages > 0 || s.light < lightSweeps {
		l.stir()
	}
}

// keepToBudget trims even a busy link while the process has more than its share, and sheds
// one that keeps taking the pages back.
func (l *link) keepToBudget() {
	s := &l.sweeper
	s.mu.Lock()
	defer s.mu.Unlock()
	before := l.measure()
	if !ration.Memory.Over() {
		return
	}
	if s.forced > maxRegrowth {
		l.mu.Lock()
		l.endUnlessNeeded(refusedMemoryShare)
		l.mu.Unlock()
	}
	l.trim()
	s.forced += max(before-l.measure(), 0)
}

// measure charges the pages that the two regions have now.
func (l *link) measure() (resident int64) {
	l.tx.mu.Lock()
	l.chargeRegion(&l.tx.meter)
	l.tx.mu.Unlock()
	l.rx.mu.Lock()
	l.chargeRegion(&l.rx.meter)
	l.rx.mu.Unlock()
	return l.Memory()
}

// chargeStep spares a process with ample memory the measuring, which takes up to 0.2 ms.
// Until the next sweep, it is charged as if all the step's traffic had touched new pages.
func (l *link) chargeStep(m *meter) (growth int64) {
	r, opened := l.regionOf(m)
	most := int64(len(r.headerPages) + len(r.inUse(opened)))
	estimate := min(m.charged.Load()+int64(m.touched-m.next+m.step), most)
	if ration.Memory.Used()+estimate > ration.Memory.Share()/4 {
		return l.chargeRegion(m)
	}
	return m.charge(estimate)
}

// chargeRegion needs the lock of m, and returns by how much its region has grown.
func (l *link) chargeRegion(m *meter) (growth int64) {
	r, opened := l.regionOf(m)
	return m.charge(r.resident(opened))
}

func (l *link) regionOf(m *meter) (r *region, opened int) {
	if m == &l.tx.meter {
		return &l.peer, l.peer.opened
	}
	l.memory.mu.Lock()
	defer l.memory.mu.Unlock()
	return &l.own, l.own.opened
}

func (m *meter) charge(resident int64) (growth int64) {
	growth = resident - m.charged.Swap(resident)
	ration.Memory.Charge(growth)
	return growth
}

// stopSweeper follows the last use of the link's resources.
func (l *link) stopSweeper() {
	l.sweeper.pending.Store(true)
	l.sweeper.timer.Stop()
	ration.Memory.Give(l.tx.meter.charged.Swap(0) + l.rx.meter.charged.Swap(0))
}
