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
	"github.com/rsock-go/rnet/internal/negotiate"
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
	rows := rowsOfThisRun()
	for i := range rows {
		if rows[i].traits&(Kernel|Anchored) == 0 {
			rows[i].traits |= Bare
		}
	}
	return rows
}

func rowsOfThisRun() []row {
	if AdapterPromised() {
		return []row{
			{"rdma", Adapter | Distant, adapter},
			{"tcp-on-rdma", Adapter | Distant | Switched | Anchored, anchoredOnAdapter},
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
		rows = append(rows, row{"shm", Shared, sharedMemory}, row{"tcp-without-tcp", Shared | Switched, switched},
			row{"tcp-on-shm", Shared | Switched | Anchored, anchoredOnSHM},
			row{"tcp-on-sim", Simulated | Switched | Anchored, anchoredOnSimulator(false)},
			row{"tcp-moving", Simulated | Switched | Anchored | Distant | Variant, anchoredOnSimulator(true)})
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
		ListenBacklog: func(address string, _ int) (net.Listener, error) { return net.Listen("tcp", address) },
	}
}

func sharedMemory(t testing.TB) *Network {
	provider, err := shm.New(shm.Config{})
	require.NoError(t, err)
	return overRnet("shm", provider, loopback, rnet.Dialer{})
}

// switched forbids the dialer to stay on TCP, which would pass every test.
func switched(testing.TB) *Network {
	return overRnet("tcp", nil, loopback, rnet.Dialer{Transports: []rnet.Transport{rnet.SHM}, NegotiationTimeout: Patience})
}

func adapter(t testing.TB) *Network {
	provider, err := rdmacore.New()
	require.NoError(t, err)
	return overRnet("rdma", provider, AdapterHosts()[0], rnet.Dialer{})
}

// adapterWithoutSRQ has no RNR retry, so a send that outruns its credits ends
// the connection.
func adapterWithoutSRQ(t testing.TB) *Network {
	provider, err := rdmacore.New()
	require.NoError(t, err)
	return overHosts(t, provider, provider, AdapterHosts()[0], rsock.StackConfig{NoSRQ: true})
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
		n := overHosts(t, server, client, SimulatedServer, rsock.StackConfig{MemoryLimit: 256 << 20})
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

func overRnet(network string, provider ibv.Provider, host netip.Addr, dialer rnet.Dialer) *Network {
	return &Network{
		Host:           host,
		ServerProvider: provider,
		ClientProvider: provider,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return dialer.DialContext(ctx, network, address)
		},
		ListenBacklog: func(address string, backlog int) (net.Listener, error) {
			cfg := rnet.ListenConfig{Backlog: backlog}
			return cfg.Listen(context.Background(), network, address)
		},
	}
}

// overHosts gives each end a host of its own, whose adapter is its provider.
func overHosts(t testing.TB, server, client ibv.Provider, host netip.Addr, cfg rsock.StackConfig) *Network {
	serverOptions, clientOptions := onOwnHost(t, server, cfg), onOwnHost(t, client, cfg)
	return &Network{
		Host:           host,
		ServerProvider: server,
		ClientProvider: client,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return negotiate.Dial(ctx, "rdma", address, negotiate.DialConfig{Options: clientOptions})
		},
		ListenBacklog: func(address string, backlog int) (net.Listener, error) {
			return negotiate.Listen(context.Background(), "rdma", address, negotiate.ListenConfig{Options: serverOptions, Backlog: backlog})
		},
	}
}

func onOwnHost(t testing.TB, adapter ibv.Provider, cfg rsock.StackConfig) negotiate.Options {
	host := negotiate.NewHost(negotiate.HostConfig{RDMA: adapter, Stack: cfg})
	t.Cleanup(func() { assert.NoError(t, host.Close()) })
	return negotiate.Options{Host: host}
}
