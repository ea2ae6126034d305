package stack

import (
	"slices"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// A Peer is a device that serves one other process, and how its streams use it.
type Peer struct {
	// Used is about when data last passed.
	Used time.Time
	// Needed says that a connection cannot do without it.
	Needed bool

	device     ibv.SheddableDevice
	expendable []ibv.Endpoint
}

// Peers returns the devices that the provider could give up, least recently used first.
// sole has the tied streams that are their connection's last carrier.
func (s *Stack) Peers(sole map[*stream.Stream]bool) []*Peer {
	provider, ok := s.provider.(ibv.SheddingProvider)
	if !ok {
		return nil
	}
	var peers []*Peer
	byDevice := map[ibv.SheddableDevice]*Peer{}
	for _, dev := range provider.SheddableDevices() {
		byDevice[dev] = &Peer{Used: dev.Made(), device: dev}
		peers = append(peers, byDevice[dev])
	}
	for _, path := range s.Streams() {
		hold := path.Hold()
		dev, _ := hold.Device.(ibv.SheddableDevice)
		switch p := byDevice[dev]; {
		case p == nil:
		case !hold.Expendable || sole[path]:
			p.Needed = true
		default:
			if p.expendable = append(p.expendable, hold.Endpoint); hold.Used.After(p.Used) {
				p.Used = hold.Used
			}
		}
	}
	slices.SortFunc(peers, func(a, b *Peer) int { return a.Used.Compare(b.Used) })
	return peers
}

// Economize is that of the provider, if it has the method.
func (s *Stack) Economize() {
	if provider, ok := s.provider.(ibv.SheddingProvider); ok {
		provider.Economize()
	}
}

// Shed is that of [ibv.SheddableDevice]. It fails for a connection that is needed, or newer than p.
func (p *Peer) Shed() (released <-chan struct{}) { return p.device.Shed(p.expendable) }
