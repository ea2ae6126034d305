package stack

import (
	"slices"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// A Peer is a device that serves one other process.
type Peer struct {
	ibv.SheddableDevice
	// Used is about when data last passed.
	Used time.Time
	// Memory is the device's, when it was listed.
	Memory int64
}

// Peers returns the devices that the provider could give up, least recently used first.
func (s *Stack) Peers() []*Peer {
	provider, ok := s.provider.(ibv.SheddingProvider)
	if !ok {
		return nil
	}
	var peers []*Peer
	byDevice := map[ibv.SheddableDevice]*Peer{}
	for _, dev := range provider.SheddableDevices() {
		byDevice[dev] = &Peer{dev, dev.Made(), dev.Memory()}
		peers = append(peers, byDevice[dev])
	}
	for _, path := range s.Streams() {
		dev, used := path.LastUse()
		sheddable, _ := dev.(ibv.SheddableDevice)
		if p := byDevice[sheddable]; p != nil && used.After(p.Used) {
			p.Used = used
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
