package scale

import (
	"flag"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

var rdmaConns = flag.Int("rdma-conns", 200, "connections to hold on an RDMA device under 8 MiB of locked memory")

// The bounds for a whole process, whatever its number of connections.
const maxThreads, maxGoroutines = 32, 32

func TestTenThousandIdleConnections(t *testing.T) {
	if testbed.AdapterPromised() {
		t.Skip("uses no adapter")
	}
	const maxResidentKiB = 16
	counts := []int{100, 1000, 10000}
	if race.Enabled {
		counts[2] = 3000 // every one has a goroutine while it carries data
	}
	p := newPair(startChild(t, self(t)), startChild(t, self(t)), "shm", "127.0.0.1:0")
	empty := p.measure()
	for _, count := range counts {
		p.client.do(p.dialUpTo(count))
		p.carry(count, 4096)
		for end, got := range p.measure() {
			each := float64(got.ResidentKiB-empty[end].ResidentKiB) / float64(count)
			t.Logf("%5d connections, %-8s %6.1f KiB resident each, %d threads, %d goroutines",
				count, endNames[end], each, got.Threads, got.Goroutines)
			require.Equal(t, count, got.Conns)
			assert.LessOrEqual(t, got.Threads, maxThreads)
			assert.LessOrEqual(t, got.Goroutines, maxGoroutines)
			// With fewer, what they share outweighs them.
			if count == 10000 {
				assert.Positive(t, each)
				assert.LessOrEqual(t, each, float64(maxResidentKiB))
			}
		}
	}
}

func TestUnderMemlockLimit(t *testing.T) {
	if !testbed.AdapterPromised() {
		t.Skip("RNET_TEST_RDMA is not set")
	}
	// The small limit runs out within a hundred dials.
	const container, small = 8 << 20, 1 << 20
	asUser := ordinaryUser(t)
	limited := func(t *testing.T, limits [2]int) pair {
		var ends [2]*child
		for i := range ends {
			ends[i] = startChild(t, asUser())
			ends[i].do(command{Verb: limit, Count: limits[i]})
		}
		return newPair(ends[0], ends[1], "rdma", netip.AddrPortFrom(testbed.AdapterHosts()[0], 0).String())
	}

	t.Run("all carry data", func(t *testing.T) {
		p, count := limited(t, [2]int{container, container}), *rdmaConns
		empty := p.measure()
		p.client.do(p.dialUpTo(count))
		p.carry(count, 4096)
		for end, got := range p.measure() {
			t.Logf("%d connections, %-8s %d KiB pinned (%.1f each), %.1f KiB resident each, %d threads, %d goroutines",
				count, endNames[end], got.PinnedKiB, float64(got.PinnedKiB)/float64(count),
				float64(got.ResidentKiB-empty[end].ResidentKiB)/float64(count), got.Threads, got.Goroutines)
			assert.Equal(t, count, got.Conns)
			assert.Positive(t, got.PinnedKiB)
			assert.LessOrEqual(t, got.PinnedKiB, container>>10)
			assert.LessOrEqual(t, got.Goroutines, maxGoroutines)
		}
	})

	for end, named := range []string{"RLIMIT_MEMLOCK", "listener is out of memory"} {
		t.Run(endNames[end]+" runs out", func(t *testing.T) {
			limits := [2]int{container, container}
			limits[end] = small
			p := limited(t, limits)
			got := p.client.try(p.dialUpTo(1000))
			t.Logf("after %d connections: %s", got.Conns, got.Err)
			require.Contains(t, got.Err, named)
			require.Positive(t, got.Conns)
			p.carry(got.Conns, 4096)
		})
	}
}
