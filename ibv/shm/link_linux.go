package shm

import (
	"sync"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

// A link is one end of the memory shared by a dialing provider and a site.
// It is their ibv.Device.
//
// Locks are taken in this order: mu, tx.mu, rx.mu, then a CQ's, memory's or a port table's.
type link struct {
	provider *Provider
	listener *listeningEnd // nil at the dialing end
	place    place
	version  uint8

	socket              *socket
	own, peer           region
	cqBell              cqBell
	controlBell         bell
	peerCQ, peerControl ringer

	// ending is set once, when the link ends.
	ending atomic.Pointer[ending]
	tenure tenure

	_  [64]byte
	tx sender
	// messagesAtRing counts those of both directions up to the last ring. It is under tx.mu.
	messagesAtRing uint64

	_  [64]byte
	rx receiver
	_  [64]byte

	memory memory
	widths widths

	// refs counts references to the device. resourceRefs counts what needs the
	// mappings and descriptors: all of refs together, service until the end, each PD, CQ and MR.
	refs, resourceRefs atomic.Int64

	// A link has goroutines only while these have work.
	hearing, service errand
	sweeper          sweeper
	// rings belongs to hearing.
	rings ringSkipper

	connectSpin, serveSpin spinner

	mu          sync.Mutex
	control     controlRings
	endpoints   map[uint32]*endpoint
	lastID      uint32
	ephemeral   *ephemeralPorts
	hasCQ       bool
	subscribers map[*func(ibv.Event)]struct{}
	// finished says that the end has been announced. Only serve writes it.
	finished bool

	events eventQueue
}

// An ending is why a link ended: no cause if either end let go or died.
type ending struct{ cause error }

func newLink(p *Provider, s *socket, at place) *link {
	l := &link{provider: p, socket: s, place: at}
	l.endpoints = map[uint32]*endpoint{}
	l.subscribers = map[*func(ibv.Event)]struct{}{}
	l.rx.qps = map[uint32]*qp{}
	l.memory.regions, l.memory.free = map[uint32]*mr{}, []span{{0, p.arenaSize}}
	if p.spareSize > 0 {
		l.memory.free = append(l.memory.free, p.spareSpan())
	}
	l.cqBell.link, l.peerCQ.link, l.peerControl.link = l, l, l
	l.peerCQ.wire, l.peerControl.wire = -1, -1
	l.hearing.init(func() { l.withResources(l.hear) })
	l.service.init(l.serve)
	l.initSweeper()
	l.retainResources()
	return l
}

// start makes a link that has met its peer a device, with one reference.
func (l *link) start() {
	census.Opened(census.Device)
	l.refs.Store(1)
	l.retainResources()
	l.provider.holdings.addLink(l)
	l.service.start()
	l.hearing.start()
	l.sweeper.economizing.start()
}

func (l *link) retainResources() { l.resourceRefs.Add(1) }

func (l *link) releaseResources() {
	if l.resourceRefs.Add(-1) != 0 {
		return
	}
	l.stopSweeper()
	l.closeSocket()
	l.dropWires()
	l.own.unmap()
	l.peer.unmap()
	l.endTenure()
}

// withResources does background work, unless the link has ended.
func (l *link) withResources(work func()) {
	if !l.ended() && addRef(&l.resourceRefs) {
		defer l.releaseResources()
		work()
	}
}

func (l *link) Retain()         { l.refs.Add(1) }
func (l *link) tryRetain() bool { return addRef(&l.refs) }

// addRef fails once the last reference has gone.
func addRef(count *atomic.Int64) bool {
	for {
		refs := count.Load()
		if refs <= 0 {
			return false
		}
		if count.CompareAndSwap(refs, refs+1) {
			return true
		}
	}
}

func (l *link) Release() {
	if l.refs.Add(-1) == 0 {
		l.end(nil)
		census.Closed(census.Device)
		l.releaseResources()
	}
}

// end takes no lock, so that whoever finds a fault can call it.
func (l *link) end(cause error) {
	if l.ended() {
		return
	}
	if l.noteShed(); l.ending.CompareAndSwap(nil, &ending{cause}) {
		l.socket.shutdown()
		l.service.kick()
	}
}

func (l *link) ended() bool { return l.ending.Load() != nil }

// takesRequests says whether the other end is still there.
func (l *link) takesRequests() bool {
	return !l.ended() && !l.socket.hungUp()
}

// serve reads control messages, moves what waited for room at the peer, and runs
// every event handler. It returns with the control bell armed.
func (l *link) serve() {
	if l.finished {
		return
	}
	l.stir() // the peer may have asked for a sweep
	for !l.ended() {
		l.controlBell.disarm()
		if l.widthDue() {
			l.followWidth()
		}
		busy := l.advance()
		l.events.deliver()
		// Requests come in runs. A dialer's answers are awaited by Connect itself.
		if busy && l.listener != nil && l.serveSpin.begin() && l.serveSpin.run(l.needsService) {
			continue
		}
		if l.controlBell.arm(); !l.needsService() {
			return
		}
	}
	l.finish()
	l.releaseResources()
}

func (l *link) needsService() bool {
	return l.due() || l.widthDue() || l.events.pending.Load() || l.ended()
}

// due says whether the peer has done something that advance must act on.
func (l *link) due() bool { return l.controlDue() || l.canResumeSends() }

// advance acts on what the peer has done, and says whether that included a
// control message.
func (l *link) advance() bool {
	if l.canResumeSends() {
		l.resumeSends()
	}
	if !l.controlDue() {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.readControl()
	l.flushControl()
	return true
}

// finish announces the end, after all that the peer sent before it.
func (l *link) finish() {
	if l.listener != nil {
		l.listener.forget(l)
	} else {
		l.provider.forget(l)
	}
	cause := l.ending.Load().cause

	l.mu.Lock()
	if cause == nil {
		l.readControl()
	}
	l.finished = true
	l.control.overflow = nil
	l.control.overflowed.Store(false)
	for _, e := range l.endpoints {
		e.peerLeft(cause)
	}
	for handler := range l.subscribers {
		l.notify(*handler, l.removal())
	}
	l.mu.Unlock()

	// The peer may have died between disarming the bell and ringing it.
	l.cqBell.wake()
	l.dropWires()
	l.events.close()
}

func (l *link) removal() ibv.Event {
	return ibv.Event{Type: ibv.EventDeviceRemoved, Cause: l.ending.Load().cause}
}

// notify has serve deliver an event.
func (l *link) notify(handler func(ibv.Event), event ibv.Event) {
	if handler != nil {
		l.events.add(func() { handler(event) })
		l.service.kick()
	}
}
