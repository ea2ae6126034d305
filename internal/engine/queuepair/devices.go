package queuepair

import (
	"cmp"
	"context"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/stats"
)

// lingerTime is how long an unused device is kept for the next queue pair. Its
// goroutines must be gone before a program's leak check gives up on them.
const lingerTime = 100 * time.Millisecond

// Devices opens a device for its first queue pair, and closes it soon after its
// last. Call its methods without any owner's lock.
type Devices struct {
	// OnUse, if set before the first, hears of each device that comes (1) or goes (-1).
	OnUse func(devices int)

	pinned  *buffers.Pinned
	options sizing.Options
	serial  atomic.Uint32

	mu     sync.Mutex
	closed bool
	open   map[ibv.Device]*device
	// past holds the counts of devices that are gone.
	past stats.ByName
}

// NewDevices returns a set whose devices share pinned, if they pin memory at all.
func NewDevices(pinned *buffers.Pinned, options sizing.Options) *Devices {
	return &Devices{pinned: pinned, options: options, open: map[ibv.Device]*device{}, past: stats.ByName{}}
}

// Close fails every queue pair, and waits until all that they held is released.
func (s *Devices) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	devices := s.list()
	for _, d := range devices {
		d.fail(failure.ErrClosed)
	}
	for _, d := range devices {
		<-d.gone
	}
}

// QueuePairs returns those that hold a part of a device, oldest first.
func (s *Devices) QueuePairs() (all []*QueuePair) {
	for _, d := range s.list() {
		all = append(all, d.listQueuePairs()...)
	}
	slices.SortFunc(all, func(a, b *QueuePair) int { return cmp.Compare(a.serial, b.serial) })
	return all
}

// Stats sums the devices, past and present.
func (s *Devices) Stats() stats.ByName {
	sums := stats.ByName{}
	s.mu.Lock()
	for name, past := range s.past {
		sums.Add(name, past)
	}
	devices := slices.Collect(maps.Values(s.open))
	s.mu.Unlock()
	for _, d := range devices {
		sums.Add(d.attr.Name, d.stats())
	}
	return sums
}

func (s *Devices) list() []*device {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.open))
}

// acquire returns the state for dev, with a reference for the caller.
func (s *Devices) acquire(ctx context.Context, dev ibv.Device) (*device, error) {
	for {
		s.mu.Lock()
		if s.closed {
			s.mu.Unlock()
			return nil, net.ErrClosed
		}
		d := s.open[dev]
		if d == nil {
			d = newDevice(s, dev)
			d.linger = time.AfterFunc(lingerTime, func() { s.endLinger(d) })
			if s.open[dev] = d; s.OnUse != nil {
				s.OnUse(1)
			}
		}
		retiring := d.retiring
		if !retiring {
			d.users++
		}
		s.mu.Unlock()

		if !retiring {
			if err := d.open(); err != nil {
				d.fail(err)
				s.release(d)
				return nil, err
			}
			return d, nil
		}
		// Its memory, and its only CQ on some devices, are needed for the next.
		select {
		case <-d.gone:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (s *Devices) release(d *device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch d.users--; {
	case d.users > 0:
	case d.retiring:
		go d.close()
	default:
		d.linger.Reset(lingerTime)
	}
}

func (s *Devices) endLinger(d *device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d.users == 0 && !d.retiring {
		d.retiring = true
		go d.close()
	}
}

// retire keeps new users from d, and has its last one close it.
func (s *Devices) retire(d *device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d.users == 0 && !d.retiring {
		go d.close()
	}
	d.retiring = true
	d.linger.Stop()
}

// forget drops a closed device but keeps its counts.
func (s *Devices) forget(d *device) {
	counts := d.stats()
	counts.CQs = 0
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.open, d.dev); s.OnUse != nil {
		s.OnUse(-1)
	}
	s.past.Add(d.attr.Name, counts)
}
