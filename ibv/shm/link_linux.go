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
	cqBell, controlBell bell
	peerCQ, peerControl ringer

	// ending is set once, when the link ends.
	ending atomic.Pointer[ending]

	_  [64]byte
	tx sender
	// messagesAtRing counts those of both directions up to the last ring. It is under tx.mu.
	messagesAtRing uint64

	_  [64]byte
	rx receiver
	_  [64]byte

	memory memory

	// refs counts references to the device. resourceRefs counts what needs the
	// mappings and descriptors: all of refs together, the goroutine, each PD, CQ and MR.
	refs, resourceRefs atomic.Int64

	connectSpin, serveSpin spinner

	mu          sync.Mutex
	control     controlRings
	endpoints   map[uint32]*endpoint
	lastID      uint32
	ephemeral   *ephemeralPorts
	hasCQ       bool
	subscribers map[*func(ibv.Event)]struct{}
	// finished says that the end has been announced.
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
	l.memory.regions, l.memory.free = map[uint32]*mr{}, []span{{0, arenaSize}}
	l.retainResources()
	return l
}

// start makes a link that has met its peer a device, with one reference.
func (l *link) start() {
	census.Opened(census.Device)
	l.refs.Store(1)
	l.retainResources()
	go l.serve()
	go l.watch()
}

func (l *link) retainResources() { l.resourceRefs.Add(1) }

func (l *link) releaseResources() {
	if l.resourceRefs.Add(-1) != 0 {
		return
	}
	l.socket.close()
	withoutLingering(func() {
		l.cqBell.close()
		l.controlBell.close()
		l.peerCQ.close()
		l.peerControl.close()
	})
	l.own.unmap()
	l.peer.unmap()
}

func (l *link) Retain() { l.refs.Add(1) }

func (l *link) tryRetain() bool {
	for {
		refs := l.refs.Load()
		if refs <= 0 {
			return false
		}
		if l.refs.CompareAndSwap(refs, refs+1) {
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
	if l.ending.CompareAndSwap(nil, &ending{cause}) {
		l.socket.shutdown()
		l.controlBell.wake()
	}
}

func (l *link) ended() bool { return l.ending.Load() != nil }

// takesRequests says whether the other end is still there.
func (l *link) takesRequests() bool {
	return !l.ended() && !l.socket.hungUp()
}

// serve is the link's goroutine. It reads control messages, moves what waited
// for room at the peer, and runs every event handler.
func (l *link) serve() {
	defer l.releaseResources()
	for !l.ended() {
		busy := l.advance()
		l.events.deliver()
		// Requests come in runs. A dialer's answers are awaited by Connect itself.
		if busy && l.listener != nil && l.serveSpin.begin() && l.serveSpin.run(l.needsService) {
			continue
		}
		l.controlBell.arm()
		if !l.needsService() {
			if err := l.controlBell.wait(); err != nil {
				l.end(err)
			}
		}
		l.controlBell.disarm()
	}
	l.finish()
}

func (l *link) needsService() bool { return l.due() || l.events.pending.Load() || l.ended() }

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
	l.events.close()
}

func (l *link) removal() ibv.Event {
	return ibv.Event{Type: ibv.EventDeviceRemoved, Cause: l.ending.Load().cause}
}

// notify has the link's goroutine deliver an event.
func (l *link) notify(handler func(ibv.Event), event ibv.Event) {
	if handler != nil {
		l.events.add(func() { handler(event) })
		l.controlBell.wake()
	}
}
