package shm

import (
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// A site is a provider's listeners in one network namespace. A dialing provider needs
// one link to it. It lasts while it has a listener or a link.
type site struct {
	sites     *sites
	identity  token
	namespace namespace
	// marker shows which threads are in a namespace that is unknown, and is otherwise nil.
	marker *socket

	// Guarded by sites.mu.
	users int
	links map[linkKey]*link
}

// A linkKey is a link's name, with the process that may use it.
type linkKey struct {
	name   token
	dialer ibv.Process
}

// sites are those of one provider.
type sites struct {
	mu  sync.Mutex
	all []*site
	// links counts those of every site, with those in the making.
	links int
}

// enter returns the site of ns, which is the calling thread's. The caller leaves it.
func (t *sites) enter(ns namespace) (*site, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.all {
		if s.namespace == ns && ns.contains(s.marker) {
			s.users++
			return s, nil
		}
	}
	s := &site{sites: t, identity: newToken(), namespace: ns, users: 1, links: map[linkKey]*link{}}
	if ns == unknownNamespace {
		var err error
		if s.marker, err = openMarker(); err != nil {
			return nil, err
		}
		ration.Descriptors.Charge(1)
	}
	t.all = append(t.all, s)
	return s, nil
}

func (s *site) leave() {
	t := s.sites
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.users--; s.users > 0 {
		return
	}
	t.all = slices.DeleteFunc(t.all, func(other *site) bool { return other == s })
	if s.marker != nil {
		s.marker.close()
		ration.Descriptors.Give(1)
	}
}

// newListeningEnd makes room for a link on sock, until its forget.
func (s *site) newListeningEnd(sock *socket) (*listeningEnd, error) {
	key := linkKey{sock.dialerName(unix.Getpeername), sock.process}
	s.sites.mu.Lock()
	defer s.sites.mu.Unlock()
	if s.sites.links >= maxLinks {
		return nil, links.Reached(unix.ENOMEM)
	}
	s.sites.links++
	s.users++
	return &listeningEnd{site: s, key: key, listeners: map[name]*listener{}}, nil
}

// publish lets the site's listeners find a link that has started.
func (s *site) publish(l *link) {
	s.sites.mu.Lock()
	defer s.sites.mu.Unlock()
	if key := l.listener.key; s.links[key] == nil && !l.ended() {
		s.links[key] = l
	}
}

func (s *site) find(key linkKey) *link {
	s.sites.mu.Lock()
	defer s.sites.mu.Unlock()
	return s.links[key]
}

// A listeningEnd has the listeners that a link reaches: those to whose own socket its
// dialer has come.
type listeningEnd struct {
	site *site
	key  linkKey

	// mu comes after a listener's. listeners is nil once the link has ended.
	mu        sync.Mutex
	listeners map[name]*listener
}

func (e *listeningEnd) add(ln *listener) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.listeners != nil {
		e.listeners[ln.place.name] = ln
	}
	return e.listeners != nil
}

func (e *listeningEnd) remove(ln *listener) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.listeners, ln.place.name)
}

// serving returns the listener whose name covers the target of r, or nil.
func (e *listeningEnd) serving(r route) *listener {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, n := range candidates(r.target) {
		if ln := e.listeners[n]; ln != nil {
			return ln
		}
	}
	return nil
}

// forget is called once, when l has ended or has failed to start.
func (e *listeningEnd) forget(l *link) {
	e.mu.Lock()
	listeners := slices.Collect(maps.Values(e.listeners))
	e.listeners = nil
	e.mu.Unlock()
	for _, ln := range listeners {
		ln.forget(l)
	}

	s := e.site
	s.sites.mu.Lock()
	if s.sites.links--; s.links[e.key] == l {
		delete(s.links, e.key)
	}
	s.sites.mu.Unlock()
	s.leave()
}
