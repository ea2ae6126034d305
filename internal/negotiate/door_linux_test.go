package negotiate

import (
	"fmt"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestNothingOutlastsAListenerAndItsConnections(t *testing.T) {
	for _, transport := range fastTransports {
		for _, listenerFirst := range []bool{true, false} {
			t.Run(fmt.Sprint(transport, ", listener first ", listenerFirst), func(t *testing.T) {
				var open atomic.Int32
				adapter := newAdapter(t)
				spawn := func() process {
					if transport == SHM {
						return newProcess(t, HostConfig{SHM: countingProvider{newSHM(t), &open}})
					}
					return newProcess(t, HostConfig{RDMA: countingProvider{adapter, &open}})
				}
				client, spare, server := spawn(), spawn(), spawn().untimed()
				before := leakcheck.Take()
				ln := server.listen(ListenConfig{})
				settled, rejoined, seeking := client.dialEcho(ln, patient), client.dialEcho(ln, patient), client.dialEcho(ln, patient)
				settled.awaitCarrier(transport)
				settled.finish()
				unaccepted, unjoined := client.dial(ln, patient), spare.dialByHand(transport, ln)
				if listenerFirst {
					require.NoError(t, ln.Close())
				}
				client.breakPaths(transport)
				rejoined.awaitCarrier(transport)
				client.breakPaths(transport)
				rejoined.finish()
				seeking.finish()
				unjoined.stream.Reset()
				_, _ = unaccepted.Close(), unjoined.tcp.Close()
				if !listenerFirst {
					require.NoError(t, ln.Close())
				}

				require.NoError(t, before.Restored())
				assert.Zero(t, open.Load(), "a door is open")
				assert.Zero(t, client.waitingKeepers.Load())
				assert.Empty(t, append(client.anchored.Conns(), server.anchored.Conns()...))
			})
		}
	}
}

func TestListenersShareADoorThatOutlastsTheFirst(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		client, server := spawn(), spawn().untimed()
		var tuned ListenConfig
		tuned.Stream.ReadBuffer = 1 << 20
		first, second, other := server.listen(ListenConfig{}), server.listen(ListenConfig{}), server.listen(tuned)
		echoes := []echo{client.dialEcho(first, patient), client.dialEcho(second, patient), client.dialEcho(other, patient)}
		rejoin := func() {
			client.breakPaths(transport)
			for _, e := range echoes {
				e.awaitCarrier(transport)
			}
		}
		doorOf := func(ln net.Listener) *door {
			l := negotiator(ln)
			l.mu.Lock()
			defer l.mu.Unlock()
			return l.doors[transport]
		}
		rejoin()
		shared := doorOf(first)
		require.Same(t, shared, doorOf(second))
		require.NotSame(t, shared, doorOf(other), "a later path has its listener's options")

		require.NoError(t, first.Close())
		echoes[0].finish()
		echoes = echoes[1:]
		require.Eventually(t, func() bool { return len(*shared.listeners.Load()) == 1 }, patience, time.Millisecond)
		rejoin()
		for _, e := range echoes {
			e.finish()
		}
	})
}

func TestFurtherPortCostsFewDescriptorsAndNoLink(t *testing.T) {
	const ports = 100
	count := func(path string) int {
		entries, err := os.ReadDir(path)
		require.NoError(t, err)
		return len(entries)
	}
	client, server := newProcess(t, HostConfig{SHM: newSHM(t)}), newProcess(t, HostConfig{SHM: newSHM(t)}).untimed()
	connect := func() {
		dialed, accepted := client.connect(server.listen(ListenConfig{}), patient)
		requireTransport(t, SHM, dialed, accepted)
	}
	connect()
	open, mapped := count("/proc/self/fd"), regions(t)
	for range ports {
		connect()
	}
	// A listener has its TCP socket, its name and, on this address, a claim.
	const listener, connection, passing = 3, 2, 8
	assert.LessOrEqual(t, count("/proc/self/fd")-open, ports*(listener+connection)+passing)
	assert.Subset(t, mapped, regions(t))
}

// regions returns the inodes of the shared memory that the process has mapped.
func regions(t *testing.T) (inodes []string) {
	mappings, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	for line := range strings.Lines(string(mappings)) {
		if strings.Contains(line, "memfd:rnet-shm") {
			inodes = append(inodes, strings.Fields(line)[4])
		}
	}
	require.NotEmpty(t, inodes)
	return inodes
}
