package ibvtest

import (
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

func personality(t *testing.T, name string) Config {
	all := Personalities()
	i := slices.IndexFunc(all, func(p Personality) bool { return p.Name == name })
	require.GreaterOrEqual(t, i, 0, name)
	return all[i].Config
}

func TestIrdmaSendsOnlyTheFirstInlineEntry(t *testing.T) {
	inLab(t, personality(t, "irdma"), func(l *lab) {
		client, server := l.connect()
		r := server.offer(16)
		id := client.post(ibv.OpSend, ibv.SendSignaled|ibv.SendInline, ibv.SGE{Buf: []byte("head")}, ibv.SGE{Buf: []byte("tail")})
		client.succeeds(id, ibv.OpSend)
		server.receives(r, []byte("head"))
	})
}

func TestMANAAndHfi1TakeOnlyRegisteredMemory(t *testing.T) {
	for _, name := range []string{"mana", "hfi1"} {
		inLab(t, personality(t, name), func(l *lab) {
			client, _ := l.connect()
			assert.Zero(l.t, client.qp.MaxInline())
			require.Error(l.t, trySend(client, ibv.SendInline, ibv.SGE{Buf: []byte("x")}))
			l.claim("inline message too large")
			require.Error(l.t, trySend(client, 0, ibv.SGE{Buf: []byte("x")}))
			l.claim("wrong local key")
		})
	}
}

func TestMANARefusesLatePosts(t *testing.T) {
	inLab(t, personality(t, "mana"), func(l *lab) {
		client, _ := l.connect()
		require.NoError(l.t, client.qp.Flush())
		assert.Equal(l.t, &ibv.StatusError{Status: ibv.StatusFlushed}, trySend(client, 0, client.buffer(8)))
	})
}

func TestBnxtFlushTakesItsGrace(t *testing.T) {
	inLab(t, personality(t, "bnxt_re"), func(l *lab) {
		l.server.wantSRQ = true
		client, server := l.connect()
		start := time.Now()
		require.NoError(l.t, client.qp.Flush())
		assert.Zero(l.t, time.Since(start))
		require.NoError(l.t, server.qp.Flush())
		assert.Equal(l.t, lastWQEGrace, time.Since(start))
	})
}

func TestErdmaHasNoIPv6(t *testing.T) {
	v6 := netip.MustParseAddr("fd00::1")
	h := NewFabric(t, personality(t, "erdma")).Host(serverAddr, v6)
	_, err := h.Listen(netip.AddrPortFrom(v6, 0), ibv.ListenOptions{})
	require.ErrorIs(t, err, syscall.EAFNOSUPPORT)

	x := newFixture(t, Rig{Client: h, Server: h, Addr: netip.IPv6Unspecified()})
	port := x.listen(ibv.ListenOptions{}).Port()
	require.NoError(t, x.reach(netip.AddrPortFrom(serverAddr, port), ibv.Path{}))
	require.ErrorIs(t, x.reach(netip.AddrPortFrom(v6, port), ibv.Path{}), syscall.EAFNOSUPPORT)
}

func TestMLX5PinsWhatItsDriverDoes(t *testing.T) {
	const KiB = 1 << 10
	for _, c := range []struct {
		page, depth, recvDepth, inline int
		granted                        int
		qp                             int64
	}{
		{4 * KiB, 64, 0, 0, 60, 20 * KiB},
		{4 * KiB, 64, 256, 60, 60, 20 * KiB},
		{4 * KiB, 64, 257, 60, 60, 24 * KiB},
		{4 * KiB, 64, 1, 61, 124, 36 * KiB},
		{4 * KiB, 51, 1, 124, 124, 20 * KiB},
		{4 * KiB, 4, 1, 4096, 828, 8 * KiB},
		{64 * KiB, 16, 16, 60, 60, 64 * KiB},
	} {
		cfg := personality(t, "mlx5")
		cfg.Memlock, cfg.PageSize = 1<<30, c.page
		inLab(t, cfg, func(l *lab) {
			client := l.resolve()
			assert.Equal(l.t, c.page, client.attr.PageSize)
			before := l.clientHost.Counters().PinnedBytes
			q, err := client.pd.(ibv.ManualPD).CreateQP(ibv.QPConfig{
				CQ: client.cq, SendDepth: c.depth, RecvDepth: c.recvDepth, MaxSGE: 2, Inline: c.inline,
			})
			require.NoError(l.t, err)
			client.qps = append(client.qps, q)
			assert.Equal(l.t, c.granted, q.MaxInline(), "%+v", c)
			assert.Equal(l.t, c.qp, l.clientHost.Counters().PinnedBytes-before, "%+v", c)
		})
	}
}

func TestMLX5SharesDoorbellPages(t *testing.T) {
	h := NewFabric(t, personality(t, "mlx5")).Host(serverAddr)
	dev, err := h.OpenDevice("")
	require.NoError(t, err)
	defer dev.Release()
	pd, err := dev.AllocPD()
	require.NoError(t, err)
	var opened []interface{ Close() error }
	var pinned int64
	costs := func(want int64) func(interface{ Close() error }, error) {
		return func(queue interface{ Close() error }, err error) {
			t.Helper()
			require.NoError(t, err)
			opened, pinned = append(opened, queue), pinned+want
			require.Equal(t, pinned, h.Counters().PinnedBytes)
		}
	}
	costs(2048*cqeSize + pageSize)(dev.CreateCQ(ibv.CQConfig{Entries: 1024}))
	costs(1024 * cqeSize)(dev.CreateCQ(ibv.CQConfig{Entries: 1023}))
	costs(4096 * srqSlotSize)(pd.CreateSRQ(ibv.SRQConfig{Depth: 1024}))
	costs(32768 * srqSlotSize)(pd.CreateSRQ(ibv.SRQConfig{Depth: 16384}))
	for len(opened) < pageSize/doorbellSize {
		costs(pageSize)(dev.CreateCQ(ibv.CQConfig{Entries: 1}))
	}
	costs(2 * pageSize)(dev.CreateCQ(ibv.CQConfig{Entries: 1}))
	for _, object := range append(opened, pd) {
		require.NoError(t, object.Close())
	}
	assert.Zero(t, h.Counters().PinnedBytes)
}
