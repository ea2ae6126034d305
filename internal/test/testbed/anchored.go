package testbed

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/ibv/rdmacore"
	"github.com/rsock-go/rnet/internal/leaf/repeat"
	"github.com/rsock-go/rnet/internal/negotiate"
	"github.com/rsock-go/rnet/rsock"
)

func anchoredOnSHM(testing.TB) *Network {
	return anchored(loopback, negotiate.Options{}, negotiate.Options{}, Patience)
}

func anchoredOnAdapter(t testing.TB) *Network {
	provider, err := rdmacore.New()
	require.NoError(t, err)
	both := onOwnHost(t, provider, rsock.StackConfig{})
	return anchored(AdapterHosts()[0], both, both, Patience)
}

// anchoredOnSimulator has real TCP on loopback, and a simulated adapter whose
// loopback addresses lead to itself too. With moves, its port keeps going down
// for a moment, and now and then its queue pairs fail.
func anchoredOnSimulator(moves bool) func(testing.TB) *Network {
	return func(t testing.TB) *Network {
		adapter := ibvtest.NewFabric(t, ibvtest.Config{RetryTimeout: 2 * Patience}).Host(SimulatedServer, SimulatedServer6)
		cfg := rsock.StackConfig{MemoryLimit: 256 << 20}
		server, client, wait := onOwnHost(t, adapter, cfg), onOwnHost(t, adapter, cfg), Patience
		if moves {
			forceMoves(t, adapter)
			wait = time.Second // a handshake that meets a port which is down waits for RetryTimeout
		}
		return anchored(loopback, server, client, wait)
	}
}

func forceMoves(t testing.TB, adapter *ibvtest.Host) {
	random := rand.New(rand.NewPCG(1, 2))
	t.Cleanup(repeat.Every(200*time.Microsecond, func() bool {
		switch n := random.IntN(300); {
		case n == 0:
			adapter.Inject(SimulatedServer, ibv.EventQPError)
		case n < 150:
			adapter.Inject(SimulatedServer, ibv.EventPortDown)
			adapter.Inject(SimulatedServer, ibv.EventPortUp)
		}
		return true
	}))
}

// anchored returns network tcp as programs get it. A dial that stays on kernel
// TCP for any reason but brevity or a forced fault would pass every test, so it fails.
func anchored(host netip.Addr, server, client negotiate.Options, wait time.Duration) *Network {
	return &Network{
		Host: host,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			conn, err := negotiate.Dial(ctx, "tcp", address, negotiate.DialConfig{Options: client, NegotiationTimeout: wait})
			if why := negotiate.FallbackOf(conn); why != nil && (why.Reason() == negotiate.ReasonRestricted || why.Reason() == negotiate.ReasonUnavailable) {
				_ = conn.Close()
				return nil, fmt.Errorf("no path: %w", why)
			}
			return conn, err
		},
		ListenBacklog: func(address string, backlog int) (net.Listener, error) {
			return negotiate.Listen(context.Background(), "tcp", address, negotiate.ListenConfig{Options: server, Backlog: backlog})
		},
	}
}
