package main

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/ibv/rdmacore"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

var hostAddr = netip.MustParseAddr("10.0.0.1")

// withProvider uses the device if one is promised, and otherwise the simulator.
func withProvider(t *testing.T, test func(*testing.T, ibv.Provider, netip.Addr)) {
	if promised, _, _ := strings.Cut(os.Getenv("RNET_TEST_RDMA"), ","); promised != "" {
		provider, err := rdmacore.New()
		require.NoError(t, err)
		test(t, provider, netip.MustParseAddr(promised))
		return
	}
	synctest.Test(t, func(t *testing.T) {
		test(t, ibvtest.NewFabric(t, ibvtest.Config{MaxDelay: time.Millisecond, Seed: 1}).Host(hostAddr), hostAddr)
	})
}

func startServer(t *testing.T, provider ibv.Provider, ip netip.Addr, limit int) netip.AddrPort {
	ln, err := provider.Listen(netip.AddrPortFrom(ip, 0), ibv.ListenOptions{})
	require.NoError(t, err)
	addr, served := ln.Addr(), make(chan error, 1)
	go func() { served <- serve(t.Context(), ln, limit, io.Discard) }()
	t.Cleanup(func() { assert.NoError(t, <-served) })
	return addr
}

func TestBothEnds(t *testing.T) {
	withProvider(t, func(t *testing.T, provider ibv.Provider, _ netip.Addr) {
		var out strings.Builder
		require.NoError(t, runBoth(t.Context(), provider, &out))
		assert.Equal(t, `fetch-and-add:    100 times, and the counter is 100
compare-and-swap: doubled it from 100 to 200
WRITE, then READ: "the server's program never saw this"
`, out.String())
	})
}

func TestClientsShareOnlyTheCounter(t *testing.T) {
	withProvider(t, func(t *testing.T, provider ibv.Provider, ip netip.Addr) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		addr := startServer(t, provider, ip, 3)
		var clients []*client
		for range 3 {
			c, err := dial(ctx, provider, addr)
			require.NoError(t, err)
			defer func() { assert.NoError(t, c.close()) }()
			clients = append(clients, c)
		}
		var working sync.WaitGroup
		for i, c := range clients {
			working.Go(func() {
				assert.NoError(t, c.write(ctx, []byte{byte(i + 1)}))
				for range 20 {
					_, err := c.fetchAdd(ctx, 1)
					assert.NoError(t, err)
				}
			})
		}
		working.Wait()
		for i, c := range clients {
			count, err := c.fetchAdd(ctx, 0)
			require.NoError(t, err)
			assert.EqualValues(t, 60, count)
			data, err := c.read(ctx, 2)
			require.NoError(t, err)
			assert.Equal(t, []byte{byte(i + 1), 0}, data)
		}
	})
}

func TestBufferReturnsWhenItsClientLeaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, host := t.Context(), ibvtest.NewFabric(t, ibvtest.Config{}).Host(hostAddr)
		addr := startServer(t, host, hostAddr, 1)
		first, err := dial(ctx, host, addr)
		require.NoError(t, err)
		require.NoError(t, first.write(ctx, []byte("mine")))

		_, err = dial(ctx, host, addr)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.ErrorContains(t, err, "no buffer is free")

		require.NoError(t, first.close())
		synctest.Wait()
		second, err := dial(ctx, host, addr)
		require.NoError(t, err)
		defer func() { assert.NoError(t, second.close()) }()
		data, err := second.read(ctx, 4)
		require.NoError(t, err)
		assert.Equal(t, make([]byte, 4), data)

		second.grant.Buffer = first.grant.Buffer
		_, err = second.read(ctx, 4)
		assert.Equal(t, &ibv.StatusError{Status: ibv.StatusRemoteAccess}, err)
	})
}

func TestOnEveryAdapter(t *testing.T) {
	for _, p := range ibvtest.Personalities() {
		t.Run(p.Name, func(t *testing.T) {
			err := runBoth(t.Context(), ibvtest.NewFabric(t, p.Config).Host(hostAddr), io.Discard)
			if !p.Config.IWARP && !p.Config.NoAtomics {
				require.NoError(t, err)
				return
			}
			assert.ErrorIs(t, err, errors.ErrUnsupported)
			assert.ErrorContains(t, err, "sim0 has no atomic operations")
		})
	}
}
