package stream_test

import (
	"fmt"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/rsock"
)

func TestFullMessagesHoldAnAlignedPowerOfTwo(t *testing.T) {
	for _, c := range []struct {
		stack          rsock.StackConfig
		payload, align int
	}{
		{rsock.StackConfig{MemoryLimit: 8 << 20}, 16 << 10, 64},
		{rsock.StackConfig{MemoryLimit: 128 << 20}, 32 << 10, 4096},
		{rsock.StackConfig{MemoryLimit: 256 << 20}, 64 << 10, 4096},
		{rsock.StackConfig{MemoryLimit: 256 << 20, NoSRQ: true}, 32 << 10, 4096},
		{rsock.StackConfig{MemoryLimit: 256 << 20, SegmentSize: 8<<10 + 16}, 8 << 10, 4096},
		{rsock.StackConfig{MemoryLimit: 256 << 20, SegmentSize: 8 << 10}, 8<<10 - 16, 16},
	} {
		t.Run(fmt.Sprintf("%+v", c.stack), func(t *testing.T) {
			simulate(t, setup{stack: c.stack}.tight(c.stack.MemoryLimit), func(t *testing.T, w *world) {
				p := w.connect()
				out, err := p.a.BorrowAtLeast(1)
				require.NoError(t, err)
				require.Equal(t, c.payload, len(out.Bytes))
				assert.Zero(t, int(uintptr(unsafe.Pointer(&out.Bytes[0]))%4096)%c.align)
				require.NoError(t, errorOf(out.Commit(c.payload)))

				send(t, p.a, content(0, 2*c.payload))
				assert.EqualValues(t, 3, p.a.Stats().SegmentsSent)
				for range 3 {
					in, err := p.b.Peek()
					require.NoError(t, err)
					require.Equal(t, c.payload, len(in.Bytes))
					assert.Zero(t, int(uintptr(unsafe.Pointer(&in.Bytes[0]))%4096)%c.align)
					require.NoError(t, in.Release(len(in.Bytes)))
				}
			})
		})
	}
}
