package ibvtest

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

var (
	clientAddr = netip.MustParseAddr("10.0.0.1")
	serverAddr = netip.MustParseAddr("10.0.0.2")
)

func twoHosts(t *testing.T, cfg Config) Rig {
	f := NewFabric(t, cfg)
	return Rig{Client: f.Host(clientAddr), Server: f.Host(serverAddr), Addr: serverAddr}
}

func TestSuite(t *testing.T) {
	for name, cfg := range map[string]Config{
		"IB":            {},
		"iWARP":         {IWARP: true},
		"delayed":       {MaxDelay: 200 * time.Microsecond, Seed: 1},
		"delayed iWARP": {MaxDelay: 200 * time.Microsecond, Seed: 2, IWARP: true},
		"small":         {NoSRQ: true, MaxInline: -1, MaxQP: 3, Memlock: 1 << 20},
	} {
		t.Run(name, func(t *testing.T) {
			RunSuite(t, func(t *testing.T) Rig { return twoHosts(t, cfg) })
		})
	}
	for _, p := range Personalities() {
		t.Run(p.Name, func(t *testing.T) {
			RunSuite(t, func(t *testing.T) Rig { return twoHosts(t, p.Config) })
		})
	}
	t.Run("loopback", func(t *testing.T) {
		RunSuite(t, func(t *testing.T) Rig {
			h := NewFabric(t, Config{}).Host(netip.MustParseAddr("fd00::1"))
			return Rig{Client: h, Server: h, Addr: netip.IPv6Loopback()}
		})
	})
}

func TestSuiteInBubbles(t *testing.T) {
	for _, c := range suiteCases() {
		t.Run(c.name, func(t *testing.T) {
			for seed := range uint64(40) {
				synctest.Test(t, func(t *testing.T) {
					c.run(newFixture(t, twoHosts(t, Config{MaxDelay: time.Millisecond, Seed: seed, IWARP: seed%2 == 1})))
				})
			}
		})
	}
}
