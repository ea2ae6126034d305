// Package stack dials and accepts streams on one provider, and holds the devices
// and budgets that they share. Package rsock is its public face, without what
// only the negotiation of network tcp needs: tags, preambles and screening.
package stack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/stats"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// maxRoomTries bounds the attempts at one stream. Another may take the room that was made for it.
const maxRoomTries = 4

// A Stack is rsock.Stack, under another name.
type Stack struct {
	provider ibv.Provider
	network  string
	pinned   *buffers.Pinned
	unread   *buffers.Unread
	devices  *queuepair.Devices

	mu sync.Mutex
	// listeners is nil once the stack is closed.
	listeners map[*listener]struct{}
}

// New returns a stack over provider.
func New(provider ibv.Provider, limits Limits) (*Stack, error) {
	switch {
	case provider == nil:
		return nil, errors.New("provider is nil")
	case limits.MemoryLimit < 0:
		return nil, fmt.Errorf("MemoryLimit %d is negative", limits.MemoryLimit)
	case limits.UnreadLimit < 0:
		return nil, fmt.Errorf("UnreadLimit %d is negative", limits.UnreadLimit)
	case limits.SegmentSize != 0 && (limits.SegmentSize < wire.MinSegment || limits.SegmentSize > wire.MaxSegment):
		return nil, fmt.Errorf("SegmentSize %d is outside %d to %d", limits.SegmentSize, wire.MinSegment, wire.MaxSegment)
	}
	pinned := buffers.NewPinned(limits.MemoryLimit)
	return &Stack{
		provider: provider, network: cmp.Or(limits.Network, "rdma"), pinned: pinned, unread: buffers.NewUnread(limits.UnreadLimit),
		devices:   queuepair.NewDevices(pinned, sizing.Options{SegmentSize: limits.SegmentSize, NoSRQ: limits.NoSRQ}),
		listeners: map[*listener]struct{}{},
	}, nil
}

// Close resets every stream, closes every listener, and waits until all that
// they held is released.
func (s *Stack) Close() error {
	s.mu.Lock()
	listeners := slices.Collect(maps.Keys(s.listeners))
	s.listeners = nil
	s.mu.Unlock()
	for _, l := range listeners {
		_ = l.Close() // its owner may have closed it meanwhile
	}
	s.devices.Close()
	return nil
}

func (s *Stack) Network() string         { return s.network }
func (s *Stack) Pinned() *buffers.Pinned { return s.pinned }
func (s *Stack) Unread() *buffers.Unread { return s.unread }
func (s *Stack) Stats() stats.ByName     { return s.devices.Stats() }

// OnUse has a new stack tell f of each device that it opens (1) or closes (-1).
func (s *Stack) OnUse(f func(devices int)) { s.devices.OnUse = f }

// Streams returns those that hold a queue pair, oldest first.
func (s *Stack) Streams() (streams []*stream.Stream) {
	for _, qp := range s.devices.QueuePairs() {
		streams = append(streams, qp.Owner().(*stream.Stream))
	}
	return streams
}

// LocalAddrs is that of the provider, if it has the method.
func (s *Stack) LocalAddrs(path ibv.Path) []ibv.PortAddr {
	lister, ok := s.provider.(ibv.AddressLister)
	if !ok {
		return nil
	}
	addrs, _ := lister.LocalAddrs(path) // a host with no device has none
	return addrs
}

func (s *Stack) newStream(ctx context.Context, endpoint ibv.Endpoint, cfg *Config, tag []byte, preamble stream.Preamble, makeRoom func(context.Context) bool) (*stream.Stream, error) {
	setup := &stream.Setup{
		Transport: s.network, Devices: s.devices, Unread: s.unread, Tag: tag, Preamble: preamble,
		ReadBuffer: cfg.ReadBuffer, WriteBuffer: cfg.WriteBuffer, SpinTime: cfg.SpinTime, KeepAlive: cfg.keepAlive(),
	}
	for tries := 1; ; tries++ {
		path, err := stream.New(ctx, endpoint, setup)
		if makeRoom == nil || tries == maxRoomTries || !errors.Is(err, syscall.ENOBUFS) || !makeRoom(ctx) {
			return path, err
		}
		if ctx.Err() != nil || errors.As(err, new(queuepair.SpentError)) { // the room is for the next attempt
			return nil, err
		}
	}
}
