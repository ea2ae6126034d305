package rsock

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// lingerTime is how long an unused device is kept for the next connection. Its
// goroutines must be gone before a program's leak check gives up on them.
const lingerTime = 100 * time.Millisecond

// A Stack runs streams over one provider. It holds no goroutine, descriptor or
// registered memory until it is used, and gives them back when it no longer is.
type Stack struct {
	provider ibv.Provider
	cfg      StackConfig
	pinned   memoryBudget
	// What windows take beyond their first size comes from two halves of
	// UnreadLimit: grown, or stalled once their reader has been seen not to read.
	grown, stalled budget
	// unread is the ordinary memory that holds unread bytes.
	unread budget
	serial atomic.Uint32

	mu        sync.Mutex
	closed    bool
	devices   map[ibv.Device]*device
	listeners map[*listener]struct{}
	// past holds the counts of devices that are gone, by name.
	past statsByName
}

// NewStack returns a stack over provider.
func NewStack(provider ibv.Provider, cfg StackConfig) (*Stack, error) {
	if provider == nil {
		return nil, errors.New("provider is nil")
	}
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	cfg.Network = cmp.Or(cfg.Network, "rdma")
	s := &Stack{
		provider:  provider,
		cfg:       cfg,
		devices:   map[ibv.Device]*device{},
		listeners: map[*listener]struct{}{},
		past:      statsByName{},
	}
	s.pinned.setLimit(cmp.Or(cfg.MemoryLimit, defaultMemoryLimit()))
	s.unread.limit = cmp.Or(cfg.UnreadLimit, defaultUnreadLimit)
	s.grown.limit, s.stalled.limit = s.unread.limit/2, s.unread.limit/2
	return s, nil
}

// Close resets every connection, closes every listener, and waits until all
// that they held is released.
func (s *Stack) Close() error {
	s.mu.Lock()
	s.closed = true
	listeners := slices.Collect(maps.Keys(s.listeners))
	devices := slices.Collect(maps.Values(s.devices))
	s.mu.Unlock()

	for _, l := range listeners {
		_ = l.close() // its owner may have closed it meanwhile
	}
	for _, d := range devices {
		d.fail(errAborted)
	}
	for _, d := range devices {
		<-d.gone
	}
	return nil
}

// acquire returns the stack's state for dev, with a reference for the caller.
func (s *Stack) acquire(ctx context.Context, dev ibv.Device) (*device, error) {
	for {
		s.mu.Lock()
		if s.closed {
			s.mu.Unlock()
			return nil, net.ErrClosed
		}
		d := s.devices[dev]
		if d == nil {
			d = newDevice(s, dev)
			s.devices[dev] = d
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

func (s *Stack) release(d *device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d.users--; d.users > 0 {
		return
	}
	d.idleSince = time.Now()
	switch {
	case d.retiring:
		go d.close()
	case d.linger == nil:
		d.linger = time.AfterFunc(lingerTime, func() { s.endLinger(d) })
	}
}

func (s *Stack) endLinger(d *device) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch left := lingerTime - time.Since(d.idleSince); {
	case d.users > 0 || d.retiring:
		d.linger = nil
	case left > 0:
		d.linger.Reset(left)
	default:
		s.retireLocked(d)
	}
}

// retireLocked keeps new users from d, and has its last one close it.
func (s *Stack) retireLocked(d *device) {
	if d.retiring {
		return
	}
	d.retiring = true
	if d.linger != nil {
		d.linger.Stop()
	}
	if d.users == 0 {
		go d.close()
	}
}

// forget drops a closed device but keeps its counts.
func (s *Stack) forget(d *device) {
	counts := d.stats()
	counts.CQs = 0
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.devices, d.dev)
	s.past.add(d.attr.Name, counts)
}

func (s *Stack) openDevices() []*device {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.devices))
}

// Conns returns the connections that hold a queue pair, oldest first.
func (s *Stack) Conns() []*Conn {
	var conns []*Conn
	for _, d := range s.openDevices() {
		for _, c := range d.connections() {
			conns = append(conns, c.view())
		}
	}
	slices.SortFunc(conns, func(a, b *Conn) int { return cmp.Compare(a.serial, b.serial) })
	return conns
}
