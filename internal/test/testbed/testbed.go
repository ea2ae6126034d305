// Package testbed runs one test body on every kind of connection that the
// library makes, and on kernel TCP, which is the oracle for all of them.
//
// When RNET_TEST_RDMA names the address of an RDMA device, only the networks
// over that device are used, and they must work.
package testbed

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

// Patience bounds a wait for something that must happen. It detects a hang and
// says nothing about speed.
const Patience = time.Minute

// emulationSlowdown is what sizes are divided by on an emulated device.
const emulationSlowdown = 16

// A Trait is a property by which a test selects networks.
type Trait uint

const (
	// Kernel is plain kernel TCP.
	Kernel Trait = 1 << iota
	// Simulated runs on ibvtest, inside one process.
	Simulated
	// Shared runs on shared memory.
	Shared
	// Switched starts as kernel TCP and moves to a better transport.
	Switched
	// Anchored keeps its TCP connection, and goes on over it when the path cannot serve.
	Anchored
	// Adapter runs on real verbs.
	Adapter
	// IWARP behaves as an iWARP adapter does.
	IWARP
	// Variant differs from another network only in how the device behaves.
	Variant
	// Distant delivers some time after Write has returned.
	Distant
	// IPv4Only has a device that knows no IPv6.
	IPv4Only
	// DataOnly is worth its time only for tests that move a lot of data.
	DataOnly
	// Bare is neither Kernel nor Anchored, and so has no descriptor.
	Bare
)

// A Network makes listeners and connections of one kind.
type Network struct {
	Name   string
	Traits Trait
	// Host is the address that servers listen on.
	Host netip.Addr
	// DialContext connects as net.Dialer's method does. The network is ignored.
	DialContext func(ctx context.Context, network, address string) (net.Conn, error)
	// ListenBacklog is Listen with a bound on connections not yet accepted. The
	// kernel's own queue is not affected.
	ListenBacklog func(address string, backlog int) (net.Listener, error)
	// ServerProvider and ClientProvider lie under the two ends, for tests that
	// play a peer by hand. They are nil where TCP makes the connection.
	ServerProvider, ClientProvider ibv.Provider

	fabric ibvtest.Config // of a simulated network
}

// Is reports whether the network has any of the traits.
func (n *Network) Is(traits Trait) bool { return n.Traits&traits != 0 }

// Listen binds a host:port address as net.Listen does.
func (n *Network) Listen(address string) (net.Listener, error) { return n.ListenBacklog(address, 0) }

// Dial connects to a host:port address.
func (n *Network) Dial(ctx context.Context, address string) (net.Conn, error) {
	return n.DialContext(ctx, "tcp", address)
}

// AnyPort is the address that makes Listen pick a free port.
func (n *Network) AnyPort() string { return netip.AddrPortFrom(n.Host, 0).String() }

// Scale shrinks a size or a count to what the network can do in good time.
func (n *Network) Scale(size int) int {
	if n.Is(Adapter) && testing.Short() {
		return max(1, size/emulationSlowdown)
	}
	return size
}

// Listener listens on a free port until the test ends.
func (n *Network) Listener(t testing.TB) net.Listener {
	t.Helper()
	ln, err := n.Listen(n.AnyPort())
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln
}

// Connect dials a listener. The connection is closed when the test ends.
func (n *Network) Connect(t testing.TB, ln net.Listener) net.Conn {
	t.Helper()
	conn, err := n.Dial(t.Context(), ln.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// Accept takes the next connection, which is closed when the test ends.
func Accept(t testing.TB, ln net.Listener) net.Conn {
	t.Helper()
	conn, err := ln.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// Pair returns the two ends of a new connection.
func (n *Network) Pair(t testing.TB) (client, server net.Conn) {
	t.Helper()
	ln := n.Listener(t)
	return n.Connect(t, ln), Accept(t, ln)
}

// Run runs body as a subtest on each network that has none of the traits in
// except.
func Run(t *testing.T, except Trait, body func(*testing.T, *Network)) {
	t.Helper()
	for _, row := range table() {
		row.run(t, except, body)
	}
}

// RunAtOnce is Run with the subtests side by side, however few cores there are.
func RunAtOnce(t *testing.T, except Trait, body func(*testing.T, *Network)) {
	t.Helper()
	var subtests sync.WaitGroup
	for _, row := range table() {
		subtests.Go(func() { row.run(t, except, body) })
	}
	subtests.Wait()
}

func (r row) run(t *testing.T, except Trait, body func(*testing.T, *Network)) {
	if r.traits&except == 0 {
		t.Run(r.name, func(t *testing.T) {
			guardAgainstHang(t)
			body(t, r.network(t))
		})
	}
}

// guardAgainstHang ends the process with every goroutine's stack if the test
// and its cleanups do not finish: a blocked call cannot be abandoned.
func guardAgainstHang(t *testing.T) {
	const limit = 3 * Patience
	guard := time.AfterFunc(limit, func() {
		debug.SetTraceback("all")
		panic(fmt.Sprintf("%s still runs after %v", t.Name(), limit))
	})
	t.Cleanup(func() { guard.Stop() })
}

// AdapterPromised reports whether this run is on real verbs.
func AdapterPromised() bool { return len(AdapterHosts()) > 0 }

// AdapterHosts returns the addresses in RNET_TEST_RDMA.
func AdapterHosts() []netip.Addr {
	var hosts []netip.Addr
	for host := range strings.FieldsFuncSeq(os.Getenv("RNET_TEST_RDMA"), func(r rune) bool { return r == ',' }) {
		hosts = append(hosts, netip.MustParseAddr(host))
	}
	return hosts
}
