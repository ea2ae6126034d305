package stream_test

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

func TestEveryKindOfDeviceCarriesManyStreams(t *testing.T) {
	setups := map[string]setup{
		"SRQ":                        {},
		"SRQ unused":                 {stack: rsock.StackConfig{NoSRQ: true}},
		"no SRQ":                     {fabric: ibvtest.Config{NoSRQ: true}},
		"iWARP":                      {fabric: ibvtest.Config{IWARP: true}},
		"little inline":              {fabric: ibvtest.Config{MaxInline: wire.HeaderSize + 1}},
		"small segments":             {stack: rsock.StackConfig{SegmentSize: wire.MinSegment}},
		"tight SRQ":                  setup{}.tight(2 << 20),
		"tight per QP":               setup{stack: rsock.StackConfig{NoSRQ: true}}.tight(2 << 20),
		"no inline":                  {fabric: ibvtest.Config{MaxInline: -1}},
		"a header's worth of inline": {fabric: ibvtest.Config{MaxInline: wire.HeaderSize}},
	}
	for _, p := range ibvtest.Personalities() {
		setups[p.Name], setups["tight "+p.Name] = setup{fabric: p.Config}, setup{fabric: p.Config}.tight(2<<20)
	}
	for name, s := range setups {
		t.Run(name, func(t *testing.T) {
			s.fabric.MaxDelay = 50 * time.Microsecond
			simulate(t, s, func(t *testing.T, w *world) {
				exchange(t, firstWindow+50_001, w.connectMany(6)...)
				if s.stack.NoSRQ || s.fabric.NoSRQ || s.fabric.IWARP {
					assert.Zero(t, w.client.Counters().RNRs+w.server.Counters().RNRs)
				}
			})
		})
	}
}

func TestThousandConnectionsFitIn8MiB(t *testing.T) {
	s := setup{fabric: ibvtest.Config{Memlock: 8 << 20, MLX5Rings: true}, stack: rsock.StackConfig{MemoryLimit: 8<<20 - 256<<10}}
	simulate(t, s, func(t *testing.T, w *world) {
		exchange(t, 20_000, w.connectMany(1000)...)
		used, _ := w.server.stack.PinnedMemory()
		pinned := w.server.Counters().PinnedBytes
		assert.GreaterOrEqual(t, used, pinned, "the budget must not undercount")
		t.Logf("%d KiB pinned, %d KiB charged, %d CQs, %d RNRs", pinned>>10, used>>10, w.server.stats().CQs, w.client.Counters().RNRs)
	})
}

func TestLimitRefusesOnlyTheNewConnection(t *testing.T) {
	for name, c := range map[string]struct {
		setup setup
		why   string
	}{
		"MemoryLimit":    {setup{fabric: ibvtest.Config{Memlock: 1 << 30}, stack: rsock.StackConfig{MemoryLimit: 1 << 20}}, "registered memory.*MemoryLimit"},
		"RLIMIT_MEMLOCK": {setup{fabric: ibvtest.Config{Memlock: 2 << 20}, stack: rsock.StackConfig{MemoryLimit: 4 << 20}}, "device memory.*ulimit -l"},
		"queue pairs":    {setup{fabric: ibvtest.Config{MaxQP: 5}}, `queue pairs \(sim0 has 5\).*max_qp`},
	} {
		t.Run(name, func(t *testing.T) {
			onBothQueues(t, c.setup, func(t *testing.T, w *world) {
				// The server is at one end of every connection, and so the first to run out.
				peers := []*node{w.client, w.node(w.stack), w.node(w.stack)}
				var pairs []pair
				for {
					to := peers[len(pairs)%len(peers)]
					a, err := w.dial(w.server, to.addr)
					if err != nil {
						require.ErrorIs(t, err, syscall.ENOBUFS)
						require.Regexp(t, c.why, requireAs[*rsock.LimitError](t, err).Error())
						break
					}
					b, err := to.ln.AcceptConn()
					require.NoError(t, err)
					pairs = append(pairs, pair{a, b})
				}
				t.Log(len(pairs), "connections")
				require.NotEmpty(t, pairs)
				_, err := w.dial(w.node(w.stack), w.server.addr)
				require.ErrorIs(t, err, syscall.ECONNREFUSED)
				require.ErrorIs(t, err, wire.RefusedResources)

				exchange(t, 40_000, pairs...)
				require.NoError(t, errors.Join(pairs[0].a.Close(), pairs[0].b.Close()))
				idle(0)
				exchange(t, 40_000, w.link(w.server, w.client))
			})
		})
	}
}

func TestFullBacklogRefusesAtOnce(t *testing.T) {
	simulate(t, setup{listen: rsock.ListenConfig{Backlog: 3}}, func(t *testing.T, w *world) {
		open, began := w.connect(), time.Now()
		for i := range 3 {
			c, err := w.dial(w.client, w.server.addr)
			require.NoError(t, err)
			send(t, c, content(i, 5000))
			idle(0)
		}
		_, err := w.dial(w.client, w.server.addr)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.ErrorContains(t, err, "backlog is full")
		assert.Zero(t, time.Since(began))

		exchange(t, 1000, open)
		for i := range 3 {
			c, err := w.server.ln.AcceptConn()
			require.NoError(t, err)
			expect(t, c, content(i, 5000))
		}
		exchange(t, 1000, w.connect())
	})
}

func TestCQsAreAddedAndNeverOverrun(t *testing.T) {
	s := setup{fabric: ibvtest.Config{MaxCQEntries: 511, Vectors: 1}, stack: rsock.StackConfig{SegmentSize: 512}}
	onBothQueues(t, s, func(t *testing.T, w *world) {
		pairs := w.connectMany(2)
		assert.Equal(t, 1, w.server.stats().CQs)
		pairs = append(pairs, w.connectMany(22)...)
		cqs := w.server.stats().CQs
		assert.GreaterOrEqual(t, cqs, 4)

		// Nobody polls while every queue fills, and is then flushed.
		w.lockstep()
		for _, p := range pairs {
			send(t, p.a, content(0, 50*(512-wire.HeaderSize)))
			send(t, p.b, content(0, 50*(512-wire.HeaderSize)))
		}
		w.client.Inject(w.client.addr.Addr(), ibv.EventQPError)
		w.server.Inject(w.server.addr.Addr(), ibv.EventQPError)
		w.client.Resume()
		w.server.Resume()
		idle(0)
		require.Empty(t, w.server.streams())

		exchange(t, 30_000, w.connectMany(len(pairs))...)
		assert.Equal(t, cqs, w.server.stats().CQs, "entries are reserved again")
	})
}

func TestManySendersIntoOneReceiver(t *testing.T) {
	s := setup{fabric: ibvtest.Config{MaxDelay: 20 * time.Microsecond}}.tight(8 << 20)
	simulate(t, s, func(t *testing.T, w *world) {
		exchange(t, 50_000, w.connectMany(256)...)
		assert.Empty(t, w.server.stats().FailedCompletions)
		t.Log(w.client.Counters().RNRs, "RNRs")
	})
}

func TestWildcardListenerServesEveryDeviceAndPort(t *testing.T) {
	simulate(t, setup{fabric: ibvtest.Config{Ports: 2}}, func(t *testing.T, w *world) {
		ips := []netip.Addr{netip.MustParseAddr("10.1.0.1"), netip.MustParseAddr("10.2.0.1"), netip.MustParseAddr("fd00::1")}
		server, client := w.node(w.stack, ips...), w.node(w.stack, netip.MustParseAddr("fd00::2"))
		var pairs []pair
		var places []string
		for _, ip := range append([]netip.Addr{server.addr.Addr()}, ips...) {
			server.addr = netip.AddrPortFrom(ip, server.addr.Port())
			p := w.link(client, server)
			assert.Equal(t, server.addr, addrPort(p.b.LocalAddr()))
			pairs, places = append(pairs, p), append(places, fmt.Sprint(p.b.Stats().Device, "/", p.b.Stats().Port))
		}
		assert.Equal(t, []string{"sim0/1", "sim0/2", "sim1/1", "sim1/2"}, places)
		exchange(t, 100_000, pairs...)
		require.Len(t, server.stack.Stats(), 2)

		idle(0) // or a verbs call could fail ahead of the event
		server.Inject(ips[0], ibv.EventPortDown)
		server.Inject(ips[1], ibv.EventDeviceRemoved)
		for _, p := range pairs[1:] {
			requireFatal(t, readError(p.b), syscall.ENETDOWN)
		}
		exchange(t, 100_000, pairs[0])
		server.RestoreDevice(ips[1])
		idle(0)
		exchange(t, 100_000, w.link(client, server))
	})
}

// Leak checks such as goleak's give up after about 400 ms.
func TestNothingOutlivesTheLastCloseForLong(t *testing.T) {
	onBothQueues(t, setup{}.tight(8<<20), func(t *testing.T, w *world) {
		p := w.connect()
		exchange(t, 1<<20, p)
		require.NoError(t, errors.Join(p.a.Close(), p.b.Close()))
		idle(100 * time.Millisecond)
		assert.Zero(t, w.client.Counters().PinnedBytes+w.server.Counters().PinnedBytes)
	})
}
