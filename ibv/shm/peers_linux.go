package shm

import (
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

const (
	// maxNames bounds the names that are filed under one link. To pass it empties them.
	maxNames = 4096
	// strangerTicks is how long a rendezvous waits for another's link, where it cannot see
	// that both are with the same process.
	strangerTicks = 2
)

// A peerKey is what the listeners of one site have in common.
type peerKey struct {
	namespace namespace
	identity  token
	process   ibv.Process
}

// A peer is a dialer's record of a link, from the start of its making.
type peer struct {
	key  peerKey
	link *link
	name token
	// settled is closed once the link has started, or never will.
	settled chan struct{}

	// Guarded by Provider.mu. names are those whose listeners have joined the link. They
	// hold while its count of closed listeners is asOf.
	names map[place]struct{}
	asOf  uint32
}

// A meeting is the outcome of a rendezvous: a listener has joined the link of peer, and
// cannot have closed while the link's count of closed listeners is asOf.
type meeting struct {
	*peer
	asOf uint32
}

// holds needs a reference to the link.
func (m meeting) holds() bool {
	return m.link.peer.closedListeners.Load() == m.asOf && m.link.takesRequests()
}

// existingLink returns the link under which dst is filed, with a reference, or nil.
func (p *Provider) existingLink(ns namespace, dst netip.AddrPort) *link {
	for _, n := range candidates(dst) {
		known := p.names[place{ns, n}]
		if known == nil || !ns.contains(known.link.socket) {
			continue
		}
		if l := known.link; l.tryRetain() {
			if (meeting{known, known.asOf}).holds() {
				return l
			}
			l.Release()
		}
		p.dropNames(known)
	}
	return nil
}

// file spares later dials to a listener the rendezvous. It needs a reference to the link.
func (p *Provider) file(at place, m meeting) {
	if !m.holds() {
		return
	}
	if m.peer.asOf != m.asOf || len(m.names) >= maxNames {
		p.dropNames(m.peer)
	}
	m.peer.asOf, m.names[at], p.names[at] = m.asOf, struct{}{}, m.peer
}

func (p *Provider) dropNames(of *peer) {
	for at := range of.names {
		if p.names[at] == of {
			delete(p.names, at)
		}
	}
	clear(of.names)
}

// meet is the dialer's half of a rendezvous. It gives a reference to a link that the
// listener has joined, or else s.making is a new link that has yet to start.
func (p *Provider) meet(s *pendingRendezvous) (m meeting, err error) {
	if err := p.admit(s.socket); err != nil {
		return m, err
	}
	identity, err := p.hear(s.socket)
	if err != nil {
		return m, err
	}
	key := peerKey{s.place.namespace, identity, s.socket.process}
	var useless *peer
	for questions := 0; ; {
		known, err := p.findPeer(s, key, useless, questions == maxQuestions)
		if err != nil {
			return m, err
		}
		if known == s.making {
			return meeting{peer: known}, known.link.askForLink(s.optional)
		}
		useless = known
		if !p.awaitLink(s, known) {
			continue
		}
		m = meeting{known, known.link.peer.closedListeners.Load()}
		joined, err := p.ask(s.socket, known.name)
		if joined {
			return m, nil
		}
		if known.link.Release(); err != nil {
			return m, err
		}
		questions++
	}
}

// findPeer returns the newest record for key. If that is missing or useless, or the
// caller wants its own, it makes one that the others will find.
func (p *Provider) findPeer(s *pendingRendezvous, key peerKey, useless *peer, wantsOwn bool) (*peer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch known := p.peers[key]; {
	case s.waiters == 0:
		return nil, net.ErrClosed
	case known != nil && known != useless && known.name != (token{}) && !wantsOwn:
		return known, nil
	case len(p.links) >= maxLinks:
		return nil, links.Reached(unix.ENOMEM)
	}
	l := newLink(p, s.socket, s.place)
	s.making = &peer{
		key: key, link: l, name: s.socket.dialerName(unix.Getsockname),
		settled: make(chan struct{}), names: map[place]struct{}{},
	}
	p.peers[key], p.links[l] = s.making, s.making
	return s.making, nil
}

// awaitLink takes a reference to a link that another rendezvous makes, unless it fails.
func (p *Provider) awaitLink(s *pendingRendezvous, of *peer) bool {
	var tired <-chan time.Time
	if of.key.process.PID == 0 { // an impostor could stall it
		tired = time.After(strangerTicks * p.rendezvousTick)
	}
	select {
	case <-of.settled:
		return of.link.tryRetain()
	case <-s.abandoned:
	case <-tired:
	}
	return false
}

// forget drops a link that has ended.
func (p *Provider) forget(l *link) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if gone := p.links[l]; gone != nil {
		p.dropPeer(gone)
	}
}

func (p *Provider) dropPeer(gone *peer) {
	p.dropNames(gone)
	delete(p.links, gone.link)
	if p.peers[gone.key] == gone {
		delete(p.peers, gone.key)
	}
}
