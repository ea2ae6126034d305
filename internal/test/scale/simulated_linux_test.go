package scale

import (
	"io"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/test/testbed"
	"github.com/rsock-go/rnet/rsock"
)

func TestHundredThousandSimulatedConnections(t *testing.T) {
	if testbed.AdapterPromised() {
		t.Skip("uses no adapter")
	}
	// One host has too few ports to dial them all.
	const clientHosts, budget = 8, 4 << 30
	count := 100000
	if race.Enabled || testing.Short() {
		count = 5000
	}
	fabric := ibvtest.NewFabric(t, ibvtest.Config{Memlock: budget, RetryTimeout: testbed.Patience})
	newStack := func(host int) *rsock.Stack {
		addr := netip.AddrFrom4([4]byte{192, 0, 2, byte(host)})
		stack, err := rsock.NewStack(fabric.Host(addr), rsock.StackConfig{MemoryLimit: budget})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, stack.Close()) })
		return stack
	}
	server, addr := newStack(1), netip.MustParseAddrPort("192.0.2.1:7000")
	ln, err := server.Listen(addr, rsock.ListenConfig{Config: rsock.Config{HandshakeTimeout: testbed.Patience}})
	require.NoError(t, err)
	var clients [clientHosts]*rsock.Stack
	for i := range clients {
		clients[i] = newStack(2 + i)
	}

	conns := make([][2]*rsock.Conn, count)
	for i := range conns {
		conns[i][0], err = clients[i%clientHosts].Dial(t.Context(), addr, rsock.DialConfig{})
		require.NoError(t, err, "dial %d", i)
		conns[i][1], err = ln.AcceptConn()
		require.NoError(t, err)
	}
	// All have data waiting before the first is read.
	const size = 100
	for i, ends := range conns {
		_, err := ends[0].Write(testbed.Bytes(uint64(i), size))
		require.NoError(t, err)
	}
	got := make([]byte, size)
	for i, ends := range conns {
		require.NoError(t, echoOnce(ends[1], size))
		_, err := io.ReadFull(ends[0], got)
		require.NoError(t, err)
		require.Equal(t, testbed.Bytes(uint64(i), size), got)
	}

	pinned, _ := server.PinnedMemory()
	stats := server.Stats()[0]
	t.Logf("%d connections on %d CQs: %d bytes pinned each", stats.Conns, stats.CQs, pinned/int64(count))
	assert.Equal(t, count, stats.Conns)
	for _, ends := range conns {
		_ = ends[0].Close() // gives up waiting after a second, which a busy machine may take
		_, err := ends[1].Read(got)
		require.Equal(t, io.EOF, err)
		_ = ends[1].Close()
	}
}
