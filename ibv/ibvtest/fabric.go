package ibvtest

import (
	"fmt"
	"hash/maphash"
	"math/rand/v2"
	"net/netip"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/census"
)

const (
	// closeGrace is how long after the test its objects may take to close.
	closeGrace = 20 * time.Second
	// maxReports keeps a violation in a loop from flooding the test's log.
	maxReports = 10
)

// A Fabric is a simulated network in which every host can reach every other.
type Fabric struct {
	t        testing.TB
	cfg      Config
	delayed  bool
	hashSeed maphash.Seed

	// mu guards the fabric and every object made from it.
	mu       sync.Mutex
	rand     *rand.Rand
	wire     schedule // delays, which may be cut short
	timeouts schedule
	hosts    []*Host
	ports    []*port // by LID, less one
	byAddr   map[netip.Addr]*port
	regions  []*mr // by half their keys; no key is used twice
	spare    []*request
	open     [census.Kinds]int
	reports  int
	ended    bool
}

// NewFabric returns a fabric that lasts until the end of the test. By then
// every object made from it must be closed, or closing in the background.
// A fabric made in a synctest bubble is for that bubble alone.
func NewFabric(t testing.TB, cfg Config) *Fabric {
	t.Helper()
	if !cfg.valid() {
		t.Fatalf("ibvtest: a limit, size or time is out of range in %+v", cfg)
	}
	f := &Fabric{
		t:        t,
		cfg:      cfg.withDefaults(),
		delayed:  cfg.MaxDelay > 0,
		hashSeed: maphash.MakeSeed(),
		rand:     rand.New(rand.NewPCG(cfg.Seed, 0)),
		byAddr:   map[netip.Addr]*port{},
		regions:  []*mr{nil},
	}
	f.wire = schedule{mu: &f.mu, start: time.Now()}
	f.timeouts = f.wire
	t.Cleanup(f.end)
	return f
}

// Host adds a host with one device for each address, named sim0, sim1 and so
// on; but see [Config.Ports]. Loopback addresses lead to the host itself.
func (f *Fabric) Host(addrs ...netip.Addr) *Host {
	f.t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	h := &Host{f: f, listeners: map[uint16][]*listener{}, dialers: map[uint16]int{}, tcpServers: map[uint16]bool{}}
	for i, addr := range addrs {
		addr = canonical(addr)
		if !addr.IsValid() || addr.IsUnspecified() || addr.IsLoopback() || f.byAddr[addr] != nil {
			f.t.Fatalf("ibvtest: address %v is taken, or not one that a device can have", addr)
		}
		if i%f.cfg.Ports == 0 {
			h.adapters = append(h.adapters, &adapter{
				host: h, name: fmt.Sprint("sim", len(h.adapters)), iWARP: f.cfg.IWARP || f.cfg.IWARPNet.Contains(addr),
			})
		}
		a := h.adapters[len(h.adapters)-1]
		p := &port{adapter: a, addr: addr, num: len(a.ports) + 1, lid: uint16(len(f.ports) + 1)}
		a.ports, h.ports, f.ports = append(a.ports, p), append(h.ports, p), append(f.ports, p)
		f.byAddr[addr] = p
	}
	f.hosts = append(f.hosts, h)
	return h
}

func canonical(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// violation fails the test and returns the error for the caller.
func (f *Fabric) violation(format string, args ...any) error {
	err := invalid(format, args...)
	switch {
	case f.ended:
	case f.cfg.OnViolation != nil:
		f.cfg.OnViolation(err)
	case f.reports < maxReports:
		f.reports++
		f.t.Errorf("%v (seed %d)\n%s", err, f.cfg.Seed, debug.Stack())
	}
	return err
}

func (f *Fabric) opened(kind census.Kind) {
	if !f.ended {
		f.open[kind]++
		census.Opened(kind)
	}
}

func (f *Fabric) closed(kind census.Kind) {
	if !f.ended {
		f.open[kind]--
		census.Closed(kind)
	}
}

func (f *Fabric) end() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, h := range f.hosts {
		h.resume()
	}
	for pause := time.Millisecond; f.open != [census.Kinds]int{} && pause < closeGrace; pause *= 2 {
		f.mu.Unlock()
		time.Sleep(pause)
		f.mu.Lock()
	}
	var left []string
	for kind, n := range f.open {
		if n > 0 {
			left = append(left, fmt.Sprint(n, " ", census.Kind(kind)))
		}
		// This test answers for the leak, so the process's census does not.
		for range n {
			census.Closed(census.Kind(kind))
		}
	}
	if left != nil {
		_ = f.violation("left open at the end of the test: %s", strings.Join(left, ", "))
	}
	f.ended = true
	f.wire.stop()
	f.timeouts.stop()
}
