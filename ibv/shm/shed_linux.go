package shm

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// essentialTime is how long a link that was made for an essential dial is kept for it.
const essentialTime = rendezvousTicks * rendezvousTick

// memoryRest is how long no link is made after one was shed for memory. A new one starts small, and would fit.
const memoryRest = 10 * time.Second

var (
	_ ibv.SheddingProvider   = (*Provider)(nil)
	_ ibv.SheddableDevice    = (*link)(nil)
	_ ibv.ExpendableEndpoint = (*endpoint)(nil)
)

// A tenure is a link's hold on the rations.
type tenure struct {
	// These are set once the link has been charged.
	made      time.Time
	essential bool
	released  chan struct{}

	closing sync.Once
	// shed is the verdict with which either end has shed the link, if one has.
	shed atomic.Uint32
}

func (t *tenure) begin(essential bool) {
	t.made, t.essential, t.released = time.Now(), essential, make(chan struct{})
}

// holdings are what a provider could give up.
type holdings struct {
	mu sync.Mutex
	// links have started, and have their socket.
	links map[*link]struct{}
	// callers are the sockets of the rendezvous at optional listeners.
	callers map[*socket]*listener
}

func (h *holdings) addLink(l *link) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.links == nil {
		h.links = map[*link]struct{}{}
	}
	h.links[l] = struct{}{}
}

func (h *holdings) listLinks() []*link {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Keys(h.links))
}

// addCaller lets Economize end a rendezvous, until remove.
func (h *holdings) addCaller(s *socket, ln *listener) (remove func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.callers == nil {
		h.callers = map[*socket]*listener{}
	}
	h.callers[s] = ln
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.callers, s)
	}
}

// SheddableDevices implements [ibv.SheddingProvider].
func (p *Provider) SheddableDevices() (devices []ibv.SheddableDevice) {
	for _, l := range p.holdings.listLinks() {
		l.mu.Lock()
		if !l.needed() {
			devices = append(devices, l)
		}
		l.mu.Unlock()
	}
	return devices
}

// Economize implements [ibv.SheddingProvider].
func (p *Provider) Economize() {
	for _, l := range p.holdings.listLinks() {
		l.withResources(l.dropWires)
	}
	h := &p.holdings
	h.mu.Lock()
	defer h.mu.Unlock()
	for s, ln := range h.callers {
		ln.refuse(s, limit.Descriptors.Reached(unix.EMFILE))
		s.shutdown()
	}
	clear(h.callers)
}

func (l *link) Made() time.Time { return l.tenure.made }
func (l *link) Memory() int64   { return l.tx.meter.charged.Load() + l.rx.meter.charged.Load() }

func (e *endpoint) SetExpendable(expendable bool) {
	e.link.mu.Lock()
	defer e.link.mu.Unlock()
	e.expendable = expendable
}

// needed is called with mu held.
func (l *link) needed() bool {
	if l.ended() {
		return false
	}
	for _, e := range l.endpoints {
		if e.state == connected && !e.expendable {
			return true
		}
	}
	return l.tenure.essential && time.Since(l.tenure.made) < essentialTime
}

// Shed ends the whole link, since a message that is published to a queue pair which has
// stopped is lost. It does not wait for the peer.
func (l *link) Shed() (released <-chan struct{}) {
	if addRef(&l.resourceRefs) {
		defer l.releaseResources()
		why := l.provider.pressure()
		l.mu.Lock()
		l.endUnlessNeeded(why)
		if l.mu.Unlock(); !l.ended() {
			return nil
		}
		l.dropWires()
	}
	l.closeSocket()
	return l.tenure.released
}

// endUnlessNeeded is called with mu held.
func (l *link) endUnlessNeeded(why verdict) {
	if l.ended() || l.needed() {
		return
	}
	if why == refusedMemoryShare {
		ration.Memory.Spare(memoryRest)
	}
	l.tenure.shed.Store(uint32(why))
	l.own.shed.Store(uint32(why))
	l.end(nil)
}

// pressure names the share for which a link is being shed.
func (p *Provider) pressure() verdict {
	if ration.Memory.Over() {
		return refusedMemoryShare
	} else if lack := p.lack(false); lack != welcome && lack != refusedMemoryShare {
		return lack
	}
	return refusedDescriptorShare
}

// noteShed comes before any queue pair can hear that the peer has left.
func (l *link) noteShed() {
	if l.peer.header != nil {
		if why := verdict(l.peer.shed.Load()); why != welcome {
			l.tenure.shed.CompareAndSwap(0, uint32(why)|shedByPeer)
		}
	}
}

// shedByPeer is a bit above any verdict.
const shedByPeer = 1 << 8

func (l *link) WasShed() error {
	why := l.tenure.shed.Load()
	if why == 0 {
		return nil
	}
	what, known := verdictLimits[verdict(why)]
	if !known {
		what = limit.Limit{Name: "resources", Remedy: "see the peer's log"}
	}
	if why&shedByPeer != 0 {
		what.Name += " at the shm peer"
	}
	return what.Reached(nil)
}

// closeSocket gives back the link's descriptor, which need not wait for its memory's last user.
func (l *link) closeSocket() {
	l.tenure.closing.Do(func() {
		if l.socket.close(); l.tenure.released != nil {
			ration.Descriptors.Give(1)
		}
		h := &l.provider.holdings
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.links, l)
	})
}

// endTenure follows the unmapping of the regions.
func (l *link) endTenure() {
	if l.tenure.released != nil {
		ration.AddressSpace.Give(l.provider.linkAddressSpace())
		ration.Mappings.Give(linkMappings)
		close(l.tenure.released)
	}
}
