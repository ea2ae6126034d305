package stream_test

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/rsock"
)

func TestUnreadBytesCostAboutTheirSize(t *testing.T) {
	for _, c := range []struct{ size, write, read, most int }{
		{2100, 2100, 0, 2304}, {2100, 100, 0, 2560}, {5000, 5000, 0, 5120}, {40_000, 900, 0, 60_000}, {30_000, 30_000, 27_900, 2304},
	} {
		simulate(t, setup{}, func(t *testing.T, w *world) {
			p := w.connect()
			for chunk := range slices.Chunk(content(0, c.size), c.write) {
				send(t, p.a, chunk)
				idle(0)
			}
			require.NoError(t, p.a.Close()) // which moves them out of registered memory
			idle(0)
			expect(t, p.b, content(0, c.read))
			assert.LessOrEqual(t, engine(p.b).BlockBytes(), c.most, "%+v", c)
			expect(t, p.b, content(c.read, c.size-c.read))
			assert.Zero(t, w.server.unreadMemory())
		})
	}
}

// capacity counts the connections that a host with so much memory can accept.
func capacity(t *testing.T, fabric ibvtest.Config, limit int64) (conns int) {
	fabric.Memlock = 1 << 40
	simulate(t, setup{fabric: fabric, conn: rsock.Config{KeepAlive: -1}}, func(t *testing.T, w *world) {
		server := w.node(rsock.StackConfig{MemoryLimit: limit})
		client := w.node(rsock.StackConfig{MemoryLimit: 8 * limit})
		for {
			if _, err := w.dial(client, server.addr); err != nil {
				require.ErrorIs(t, err, syscall.ECONNREFUSED)
				break
			}
			_, err := server.ln.Accept()
			require.NoError(t, err)
			conns++
		}
		used, _ := server.stack.PinnedMemory()
		assert.GreaterOrEqual(t, used, server.Counters().PinnedBytes, "the budget must not undercount")
	})
	return conns
}

func TestHigherLimitAdmitsNoFewerConnections(t *testing.T) {
	for name, fabric := range map[string]ibvtest.Config{
		"SRQ": {MLX5Rings: true}, "64 KiB pages": {MLX5Rings: true, PageSize: 64 << 10}, "no SRQ": {NoSRQ: true}, "no inline": {MaxInline: -1},
	} {
		t.Run(name, func(t *testing.T) {
			limits := []int64{7, 8, 31, 32, 62, 64, 67, 127, 128, 131}
			if fabric.MaxInline < 0 || testing.Short() && !fabric.NoSRQ && fabric.PageSize == 0 {
				limits = limits[:4]
			}
			var counts []int
			for _, limit := range limits {
				counts = append(counts, capacity(t, fabric, limit<<20))
			}
			t.Log(limits, "MiB hold", counts)
			assert.True(t, slices.IsSorted(counts))
		})
	}
}

func TestBudgetCoversWhatEachAdapterPins(t *testing.T) {
	for _, p := range ibvtest.Personalities() {
		for _, page := range []int{4 << 10, 64 << 10} {
			for _, limit := range []int64{8 << 20, 256 << 20} {
				t.Run(fmt.Sprint(p.Name, page, limit), func(t *testing.T) {
					p.Config.PageSize = page
					simulate(t, setup{fabric: p.Config}.tight(limit), func(t *testing.T, w *world) {
						pairs := w.connectMany(20)
						exchange(t, 100_000, pairs...)
						idle(0)
						used, _ := w.server.stack.PinnedMemory()
						assert.GreaterOrEqual(t, used, w.server.Counters().PinnedBytes)
					})
				})
			}
		}
	}
}

func TestDeepSendQueuesComeBack(t *testing.T) {
	simulate(t, setup{}.tight(2<<20), func(t *testing.T, w *world) {
		w.connect() // keeps the device open
		var pinned []int64
		for range 4 {
			p := w.connect()
			used, _ := w.server.stack.PinnedMemory()
			pinned = append(pinned, used)
			require.NoError(t, errors.Join(p.a.Close(), p.b.Close()))
			idle(0)
		}
		assert.Len(t, slices.Compact(pinned), 1)
	})
}
