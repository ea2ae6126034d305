package stream_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/wire"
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

func TestCopiesAndLoansCrossUnequalSegments(t *testing.T) {
	sizes := []int{wire.MinSegment, 64<<10 + wire.HeaderSize, 200_000}
	for i := range len(sizes) * len(sizes) {
		near, far := sizes[i/len(sizes)], sizes[i%len(sizes)]
		t.Run(fmt.Sprint(near, " to ", far), func(t *testing.T) {
			simulate(t, setup{stack: rsock.StackConfig{SegmentSize: near}}, func(t *testing.T, w *world) {
				middle := w.node(rsock.StackConfig{SegmentSize: far})
				in, out := w.link(w.client, middle), w.link(middle, w.server)
				data := content(0, 600_000)
				done := make(chan error, 2)
				go func() {
					loan, err := in.a.BorrowAtLeast(rsock.MaxAtLeast)
					if err == nil {
						n, commitErr := loan.Commit(copy(loan.Bytes, data))
						err = errors.Join(commitErr, errorOf(in.a.ReadFrom(io.LimitReader(bytes.NewReader(data[n:]), 1<<30))))
					}
					done <- errors.Join(err, in.a.CloseWrite())
				}()
				go func() { done <- errors.Join(errorOf(in.b.WriteTo(out.a)), out.a.CloseWrite()) }()

				for rest := data; len(rest) > 0; {
					least := min(len(rest), rsock.MaxAtLeast)
					loan, err := out.b.PeekAtLeast(least)
					require.NoError(t, err)
					require.True(t, bytes.HasPrefix(loan.Bytes, rest[:least]))
					require.NoError(t, loan.Release(least))
					rest = rest[least:]
				}
				require.NoError(t, errors.Join(<-done, <-done))
				assert.Zero(t, middle.unreadMemory()+w.server.unreadMemory())
			})
		})
	}
}
