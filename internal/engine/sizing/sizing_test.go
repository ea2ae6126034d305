package sizing

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/ibv"
)

func TestRNRDelayGrowsWithConnectionsOnlyWhereRetriesCostCPU(t *testing.T) {
	adapter := For(ibv.DeviceAttr{}, Options{}, 1<<30)
	emulated := For(ibv.DeviceAttr{Emulated: true}, Options{}, 1<<30)
	for conns, want := range map[int]time.Duration{1: 20 * time.Millisecond, 100: 400 * time.Millisecond, 100_000: maxRNRDelay} {
		assert.Equal(t, want, emulated.RNRDelayAmong(conns), conns)
		assert.Equal(t, 300*time.Microsecond, adapter.RNRDelayAmong(conns), conns)
	}
}

func TestBuffersThatGiveTheirPagesBackShareNone(t *testing.T) {
	for page, payload := range map[int]int{4 << 10: 64 << 10, 16 << 10: 60 << 10, 64 << 10: 60 << 10} {
		s := For(ibv.DeviceAttr{MaxReceiveMemory: 68 << 20, PageSize: page}, Options{}, 1<<30)
		assert.Zero(t, s.Stride()%page, page)
		assert.Equal(t, payload, s.Payload(), page)
	}
}
