package shm

import (
	"net/netip"
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
)

// maxOverflow is more than an honest peer can leave unread: dials are refused
// well before it, and a connection needs two messages at most.
const maxOverflow = 4 * maxEndpoints

// controlRings is this end's place in the two rings of control messages. It is
// written under link.mu.
type controlRings struct {
	taken atomic.Uint64
	// sent counts messages in the peer's ring, which has room up to limit.
	sent, limit uint64
	// overflow holds, in order, the messages that found the ring full.
	overflow   []controlMessage
	overflowed atomic.Bool
}

func (l *link) controlDue() bool {
	next := l.control.taken.Load()
	return l.own.control[next%controlSlots].stamp.Load() > next ||
		l.control.overflowed.Load() && l.peer.controlFull.Load() == 0
}

// sendControl never waits and never drops a message of a live link.
func (l *link) sendControl(m *controlMessage) {
	c := &l.control
	switch {
	case l.ended():
	case len(c.overflow) == 0 && l.writeControl(m):
		l.peerControl.ring()
	case len(c.overflow) >= maxOverflow:
		l.end(violation("it left %d control messages unread", maxOverflow))
	default:
		c.overflow = append(c.overflow, *m)
		l.flushControl()
	}
}

func (l *link) writeControl(m *controlMessage) bool {
	c := &l.control
	if c.sent >= c.limit {
		taken := l.peer.controlTaken.Load()
		if taken > c.sent {
			l.end(violation("it read control message %d of %d", taken, c.sent))
			return false
		}
		if c.limit = taken + controlSlots; c.sent >= c.limit {
			return false
		}
	}
	s := &l.peer.control[c.sent%controlSlots]
	s.message = *m
	c.sent++
	raceRelease()
	s.stamp.Store(c.sent)
	return true
}

func (l *link) flushControl() {
	c := &l.control
	if len(c.overflow) == 0 {
		return
	}
	// Ask before looking, so that room made in between is not missed.
	c.overflowed.Store(true)
	l.peer.controlFull.Store(1)
	for len(c.overflow) > 0 && l.writeControl(&c.overflow[0]) {
		c.overflow = c.overflow[1:]
	}
	if len(c.overflow) == 0 {
		c.overflow = nil
		c.overflowed.Store(false)
	}
	l.peerControl.ring()
}

// readControl takes at most one ring of messages, so that a flood cannot hold
// the lock.
func (l *link) readControl() {
	for range controlSlots {
		next := l.control.taken.Load()
		s := &l.own.control[next%controlSlots]
		stamp := s.stamp.Load()
		if stamp <= next || l.finished {
			break
		}
		if stamp != next+1 {
			l.end(violation("control message %d has stamp %d", next, stamp))
			return
		}
		raceAcquire()
		m := s.message
		// Besides making room, these keep later uses of m from reading the slot.
		l.control.taken.Store(stamp)
		l.own.controlTaken.Store(stamp)
		if err := l.handleControl(&m); err != nil {
			l.end(err)
			return
		}
	}
	if l.own.controlFull.Load() != 0 && l.own.controlFull.Swap(0) != 0 {
		l.peerControl.ring()
	}
}

func (l *link) handleControl(m *controlMessage) error {
	if m.privateLen > ibv.MaxPrivateData || m.rnrRetry > ibv.EndlessRNRRetry || m.id == 0 {
		return violation("a control message has connection %d, %d bytes of private data and RNR retry %d",
			m.id, m.privateLen, m.rnrRetry)
	}
	// A message for a connection that is gone crossed its disconnect.
	e := l.endpoints[m.id]
	switch dialer := l.listener == nil; {
	case m.kind == controlRequest && !dialer:
		if why, taken := l.takeRequest(m); !taken {
			l.sendControl(&controlMessage{id: m.id, kind: controlReject, verdict: why})
		}
	case (m.kind == controlAccept || m.kind == controlReject) && dialer:
		if e != nil && e.state == connecting {
			e.answered(m)
		}
	case m.kind == controlDisconnect:
		if e != nil {
			e.peerLeft(nil)
		}
	default:
		return violation("a control message of kind %d is out of place", m.kind)
	}
	return nil
}

// takeRequest queues a request for Accept. A rejection with no verdict says that
// nobody listens.
func (l *link) takeRequest(m *controlMessage) (why verdict, taken bool) {
	table := &l.provider.accepted
	source, target := netip.AddrFrom16(m.source).Unmap(), netip.AddrFrom16(m.target).Unmap()
	r := route{namespace: l.place.namespace, source: source, target: netip.AddrPortFrom(target, m.targetPort)}
	if ipaddr.NeedsZone(source) || ipaddr.NeedsZone(target) {
		r.zone = m.zone
	}
	ln := l.listener.serving(r)
	switch {
	case l.ended() || l.endpoints[m.id] != nil || ln == nil || !ln.serves(r):
		return 0, false
	case len(l.endpoints) >= maxEndpoints:
		return refusedConnections, false
	}

	e := &endpoint{link: l, id: m.id, state: requested}
	port := m.sourcePort
	switch {
	case port != 0 && m.portTerms != replaceFreely && table.admit(&e.lease, r, port):
	case port != 0 && m.portTerms == replaceNever:
		return refusedPair, false
	default:
		if port, taken = table.choose(&e.lease, r, port, ln.ephemeral); !taken {
			return refusedPorts, false
		}
	}
	e.setAddresses(r, port)
	e.recordPeerTerms(m)
	if why, taken = ln.enqueue(e); !taken {
		table.release(&e.lease)
		return why, false
	}
	l.endpoints[e.id] = e
	return 0, true
}
