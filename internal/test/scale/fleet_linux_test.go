package scale

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

// links returns the address space and the pages of the process's shm regions, in KiB.
func (c *peerProcess) links() (mapped, resident int) {
	smaps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", c.Cmd.Process.Pid))
	require.NoError(c.t, err)
	for _, mapping := range strings.Split(string(smaps), "memfd:rnet-shm")[1:] {
		number := func(key string) (n int) {
			_, value, _ := strings.Cut(mapping, "\n"+key+":")
			_, _ = fmt.Sscan(value, &n)
			return n
		}
		mapped, resident = mapped+number("Size"), resident+number("Rss")
	}
	return mapped, resident
}

func (c *peerProcess) awaitIdleLinks(count int) {
	require.EventuallyWithT(c.t, func(t *assert.CollectT) {
		mapped, resident := c.links()
		assert.InDelta(t, 41<<10, mapped/count, 1<<10)
		assert.LessOrEqual(t, resident/count, 12*os.Getpagesize()>>10)
	}, testbed.Patience, 100*time.Millisecond)
}

func TestIdleClientProcessesCostLittle(t *testing.T) {
	if testbed.AdapterPromised() {
		t.Skip("uses no adapter")
	}
	t.Parallel()
	const clients = 8
	server := startPeer(t, peerCommand())
	address := server.do(command{Verb: listen, Network: "tcp", Address: "127.0.0.1:0"}).Address
	var first reply
	for i := range clients {
		p := pair{startPeer(t, peerCommand()), server, "tcp", address}
		p.client.do(p.dialUpTo(1))
		// Short messages leave buffers on their way back that long ones have filled.
		for _, size := range []int{64, 4 << 20, 4 << 20, 64, 64, 64, 64, 64} {
			p.carryFrom(i, 1, size)
		}
		if _, resident := server.links(); i == 0 {
			require.Greater(t, resident, 4<<10)
			first = server.do(command{Verb: measure})
		}
	}

	server.awaitIdleLinks(clients)
	last := server.do(command{Verb: measure})
	assert.LessOrEqual(t, last.Goroutines, first.Goroutines)
	assert.LessOrEqual(t, last.Descriptors-first.Descriptors, int64(2*(clients-1)))
	assert.LessOrEqual(t, (last.Heap-first.Heap)/(clients-1), int64(128<<10))
}

func TestClientOfManyBusyConnectionsShrinksAsWell(t *testing.T) {
	if testbed.AdapterPromised() {
		t.Skip("uses no adapter")
	}
	t.Parallel()
	const conns = 32
	p := newPair(startPeer(t, peerCommand()), startPeer(t, peerCommand()), "tcp", "127.0.0.1:0")
	p.client.do(p.dialUpTo(conns))
	widen := func() {
		for mapped := 0; mapped < 100<<10; mapped, _ = p.server.links() {
			p.carry(conns, 2<<20)
		}
	}
	widen()
	p.server.awaitIdleLinks(1)
	p.client.awaitIdleLinks(1)
	widen()
}
