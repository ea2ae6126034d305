package ibvtest

import (
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rsock-go/rnet/ibv"
)

// A Host is one machine on a [Fabric], with one process on it. It is an
// [ibv.Provider], an [ibv.DeviceOpener] and an [ibv.AddressLister].
type Host struct {
	f        *Fabric
	adapters []*adapter
	ports    []*port

	listeners map[uint16][]*listener
	dialers   map[uint16]int // how many endpoints use each port
	nextPort  int
	// tcpServers are the ports that HoldTCPPort has taken.
	tcpServers map[uint16]bool

	counters       Counters
	idlePolls      atomic.Int64 // those that took no lock, and are not in counters
	callsToFailure atomic.Int64 // calls until the one that fails; 0 for none

	paused, vanished bool
	pausedWaits      []*sync.Cond // waits that only the pause holds up
	events           fifo[func()] // calls of handlers
	dispatching      bool
}

var (
	_ ibv.Provider      = (*Host)(nil)
	_ ibv.DeviceOpener  = (*Host)(nil)
	_ ibv.AddressLister = (*Host)(nil)
)

// Counters returns what the host has done so far.
func (h *Host) Counters() Counters {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	c, idle := h.counters, h.idlePolls.Load()
	c.Calls += idle
	c.Polls += idle
	return c
}

// DeviceNames implements [ibv.DeviceOpener].
func (h *Host) DeviceNames() ([]string, error) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	if err := h.call("DeviceNames"); err != nil {
		return nil, err
	}
	var names []string
	for _, a := range h.adapters {
		if !a.absent {
			names = append(names, a.name)
		}
	}
	return names, nil
}

// OpenDevice implements [ibv.DeviceOpener].
func (h *Host) OpenDevice(name string) (ibv.Device, error) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	if err := h.call("OpenDevice"); err != nil {
		return nil, err
	}
	for _, a := range h.adapters {
		if !a.absent && (name == "" || name == a.name) {
			return a.retain(), nil
		}
	}
	return nil, fmt.Errorf("ibvtest: open device %q: %w", name, syscall.ENODEV)
}

// LocalAddrs implements [ibv.AddressLister].
func (h *Host) LocalAddrs(path ibv.Path) ([]ibv.PortAddr, error) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	if err := h.call("LocalAddrs"); err != nil {
		return nil, err
	}
	var addrs []ibv.PortAddr
	for _, p := range h.ports {
		if p.active() && p.on(path) && !p.ruledOut(path) && !p.addr.IsLinkLocalUnicast() {
			addrs = append(addrs, ibv.PortAddr{Addr: p.addr, Device: p.adapter.name, Port: p.num})
		}
	}
	return addrs, nil
}

// call counts a fallible call, and fails it if its turn has come.
func (h *Host) call(name string) error {
	h.counters.Calls++
	if h.callsToFailure.Load() > 0 && h.callsToFailure.Add(-1) == 0 {
		return fmt.Errorf("ibvtest: injected failure of %s: %w", name, syscall.EIO)
	}
	return nil
}

// pin charges whole pages against Memlock and returns the charge.
func (h *Host) pin(size int) (int64, error) {
	page := int64(h.f.cfg.PageSize)
	charge := (int64(size) + page - 1) &^ (page - 1)
	if limit := h.f.cfg.Memlock; limit > 0 && charge > limit-h.counters.PinnedBytes {
		return 0, fmt.Errorf("ibvtest: pin %d bytes with %d of RLIMIT_MEMLOCK's %d in use: %w",
			charge, h.counters.PinnedBytes, limit, syscall.ENOMEM)
	}
	h.counters.PinnedBytes += charge
	return charge, nil
}

func (h *Host) unpin(charge int64) { h.counters.PinnedBytes -= charge }

// await waits until the fabric makes ready true and the host runs, or until
// the program itself makes interrupted true.
func (h *Host) await(changed *sync.Cond, ready, interrupted func() bool) {
	for !interrupted() {
		if ready() {
			if !h.paused {
				return
			}
			h.pausedWaits = append(h.pausedWaits, changed)
		}
		changed.Wait()
	}
}

// emit hands an event to the host's event goroutine.
func (h *Host) emit(handler func(ibv.Event), event ibv.Event) {
	if handler != nil {
		h.events.push(func() { handler(event) })
		h.startDispatch()
	}
}

func (h *Host) startDispatch() {
	if !h.dispatching && !h.paused && h.events.len > 0 {
		h.dispatching = true
		go h.dispatch()
	}
}

func (h *Host) dispatch() {
	h.f.mu.Lock()
	for !h.paused && h.events.len > 0 {
		next := h.events.pop()
		h.f.mu.Unlock()
		next()
		h.f.mu.Lock()
	}
	h.dispatching = false
	h.f.mu.Unlock()
}
