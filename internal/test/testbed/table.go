package testbed

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/ibv/rdmacore"
	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/rsock"
)

var loopback = netip.MustParseAddr("127.0.0.1")

// The addresses of the simulated hosts, from the ranges kept for documentation.
var (
	SimulatedServer  = netip.MustParseAddr("192.0.2.1")
	SimulatedServer6 = netip.MustParseAddr("2001:db8::1")
	SimulatedClient  = netip.MustParseAddr("192.0.2.2")
	SimulatedClient6 = netip.MustParseAddr("2001:db8::2")
)

type row struct {
	name   string
	traits Trait
	build  func(testing.TB) *Network
}

func (r row) network(t testing.TB) *Network {
	n := r.build(t)
	n.Name, n.Traits = r.name, r.traits
	return n
}

var kernelRow = row{"kernel", Kernel, kernel}

func table() []row {
	if AdapterPromised() {
		return []row{
			{"rdma", Adapter | Distant, adapter},
			{"rdma-nosrq", Adapter | Distant | Variant | DataOnly, adapterWithoutSRQ},
		}
	}
	rows := []row{
		kernelRow,
		{"sim-ib", Simulated, simulated(ibvtest.Config{})},
		{"sim-iwarp", Simulated | IWARP | Distant | Variant, simulated(ibvtest.Config{IWARP: true})},
		{"sim-delayed", Simulated | Distant | Variant, simulated(ibvtest.Config{MaxDelay: 50 * time.Microsecond})},
	}
	for _, p := range ibvtest.Personalities() {
		traits := Simulated | Variant
		if p.Config.IWARP {
			traits |= IWARP | Distant
		}
		if p.Config.IPv4Only {
			traits |= IPv4Only
		}
		rows = append(rows, row{"sim-" + p.Name, traits, simulated(p.Config)})
	}
	if runtime.GOOS == "linux" {
		rows = append(rows, row{"shm", Shared, sharedMemory}, row{"tcp-to-shm", Shared | Switched, switched})
	}
	return rows
}

// KernelTCP returns the oracle, whichever networks this run uses.
func KernelTCP(t testing.TB) *Network { return kernelRow.network(t) }

// Named returns a network of this run, for a child process to reach its parent.
func Named(t testing.TB, name string) *Network {
	t.Helper()
	for _, row := range table() {
		if row.name == name {
			return row.network(t)
		}
	}
	require.FailNow(t, fmt.Sprintf("no network named %q", name))
	return nil
}

func kernel(testing.TB) *Network {
	return &Network{
		Host: loopback,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		},
		listen: func(address string, _ int) (net.Listener, error) { return net.Listen("tcp", address) },
	}
}

func sharedMemory(t testing.TB) *Network {
	provider, err := shm.New(shm.Config{})
	require.NoError(t, err)
	n := overRnet("shm", loopback, rnet.Dialer{})
	n.ServerProvider, n.ClientProvider = provider, provider
	return n
}

// switched forbids the dialer to stay on TCP, which would pass every test.
func switched(testing.TB) *Network {
	return overRnet("tcp", loopback, rnet.Dialer{Transports: []rnet.Transport{rnet.SHM}, NegotiationTimeout: Patience})
}

func adapter(t testing.TB) *Network {
	provider, err := rdmacore.New()
	require.NoError(t, err)
	n := overRnet("rdma", AdapterHosts()[0], rnet.Dialer{})
	n.ServerProvider, n.ClientProvider = provider, provider
	return n
}

// adapterWithoutSRQ has no RNR retry, so a send that outruns its credits ends
// the connection.
func adapterWithoutSRQ(t testing.TB) *Network {
	provider, err := rdmacore.New()
	require.NoError(t, err)
	return overStacks(t, provider, provider, AdapterHosts()[0], rsock.StackConfig{Network: "rdma", NoSRQ: true})
}

// simulated retries for long by default. A send to a peer that has left must
// not time out ahead of the disconnect, however busy the machine is.
func simulated(cfg ibvtest.Config) func(testing.TB) *Network {
	cfg.RetryTimeout = cmp.Or(cfg.RetryTimeout, 2*Patience)
	return func(t testing.TB) *Network {
		fabric := ibvtest.NewFabric(t, cfg)
		server := fabric.Host(SimulatedServer, SimulatedServer6)
		client := fabric.Host(SimulatedClient, SimulatedClient6)
		// A fixed budget keeps the results apart from this user's memlock limit.
		n := overStacks(t, server, client, SimulatedServer, rsock.StackConfig{Network: "rdma", MemoryLimit: 256 << 20})
		n.fabric = cfg
		return n
	}
}

// WithRetryTimeout returns a simulated network like n, on a fabric of its own
// that gives up on a silent peer after timeout.
func (n *Network) WithRetryTimeout(t testing.TB, timeout time.Duration) *Network {
	cfg := n.fabric
	cfg.RetryTimeout = timeout
	return row{n.Name, n.Traits, simulated(cfg)}.network(t)
}

func overRnet(network string, host netip.Addr, dialer rnet.Dialer) *Network {
	return &Network{
		Host: host,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return dialer.DialContext(ctx, network, address)
		},
		listen: func(address string, backlog int) (net.Listener, error) {
			cfg := rnet.ListenConfig{Backlog: backlog}
			return cfg.Listen(context.Background(), network, address)
		},
	}
}

// overStacks gives each end a stack of its own, and does the little that
// package rnet does on top: it parses addresses and wraps errors.
func overStacks(t testing.TB, server, client ibv.Provider, host netip.Addr, cfg rsock.StackConfig) *Network {
	serverStack, clientStack := newStack(t, server, cfg), newStack(t, client, cfg)
	return &Network{
		Host:           host,
		ServerProvider: server,
		ClientProvider: client,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			addr, err := netip.ParseAddrPort(address)
			if err != nil {
				return nil, err
			}
			conn, err := clientStack.Dial(ctx, addr, rsock.DialConfig{})
			if err != nil {
				return nil, &net.OpError{Op: "dial", Net: cfg.Network, Addr: net.TCPAddrFromAddrPort(addr), Err: err}
			}
			return conn, nil
		},
		listen: func(address string, backlog int) (net.Listener, error) {
			addr, err := netip.ParseAddrPort(address)
			if err != nil {
				return nil, err
			}
			ln, err := serverStack.Listen(addr, rsock.ListenConfig{Backlog: backlog})
			if err != nil {
				return nil, &net.OpError{Op: "listen", Net: cfg.Network, Addr: net.TCPAddrFromAddrPort(addr), Err: err}
			}
			return ln, nil
		},
	}
}

func newStack(t testing.TB, provider ibv.Provider, cfg rsock.StackConfig) *rsock.Stack {
	stack, err := rsock.NewStack(provider, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, stack.Close()) })
	return stack
}
