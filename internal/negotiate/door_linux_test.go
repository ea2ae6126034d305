package negotiate

import (
	"fmt"
	"sync/atomic"
	"testing"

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
