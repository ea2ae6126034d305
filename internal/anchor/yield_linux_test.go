package anchor_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/stack"
)

func TestSeizureWaitsNoLongerThanItsCaller(t *testing.T) {
	simulated(t, ibvtest.Config{RetryTimeout: time.Hour}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		time.Sleep(time.Second)
		r.hosts[1].Silence(simulatedAddrs[1], true)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		start := time.Now()
		require.True(t, r.group.SeizeRoom(ctx))
		assert.Equal(t, 10*time.Millisecond, time.Since(start))
		time.Sleep(time.Second)
		assert.Less(t, len(r.stacks[0].Streams())+len(r.stacks[1].Streams()), 2, "the path ends all the same")
	})
}

func TestDialWaitsForRoomNoLongerThanItsContext(t *testing.T) {
	simulated(t, ibvtest.Config{MaxQP: 1, RetryTimeout: time.Hour}, func(t *testing.T, r *rig) {
		r.moveToPath(r.connect())
		time.Sleep(time.Second)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		start, calls := time.Now(), 0
		cfg := stack.DialConfig{Config: r.config, MakeRoom: func(ctx context.Context) bool {
			calls++
			r.hosts[1].Silence(simulatedAddrs[1], true)
			return r.group.MakeRoom(ctx)
		}}
		_, err := r.stacks[0].Dial(ctx, netip.AddrPortFrom(simulatedAddrs[1], 1), cfg)
		assert.ErrorIs(t, err, syscall.ENOBUFS)
		assert.Equal(t, 10*time.Millisecond, time.Since(start))
		assert.Equal(t, 1, calls)
	})
}

func TestSeizureLosesNoByte(t *testing.T) {
	data := make([]byte, 6<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	// With the shorter, CloseWrite comes before the seizure. With the longer, a Write waits.
	for _, size := range []int{100_000, len(data)} {
		for _, personality := range ibvtest.Personalities() {
			for writer := range 2 {
				t.Run(fmt.Sprint(size, " bytes, ", personality.Name, ", from end ", writer), func(t *testing.T) {
					cfg := personality.Config
					cfg.MaxDelay = 50 * time.Microsecond
					for _, after := range []time.Duration{0, 30 * time.Microsecond, time.Second} {
						simulated(t, cfg, func(t *testing.T, r *rig) { r.seizeAmidLoans(writer, data[:size], after) })
					}
				})
			}
		}
	}
}

// seizeAmidLoans takes the path of a transfer while the reader has a loan out in each direction.
func (r *rig) seizeAmidLoans(writer int, data []byte, after time.Duration) {
	t, p := r.t, r.connect()
	r.moveToPath(p)
	from, to := p.ends[writer], p.ends[1-writer]
	reply, err := to.Borrow()
	require.NoError(t, err)
	go func() {
		_, err := from.Write(data)
		assert.NoError(t, err)
		assert.NoError(t, from.CloseWrite())
	}()
	first, err := to.Peek()
	require.NoError(t, err)
	time.Sleep(after)
	require.True(t, r.group.SeizeRoom(t.Context()))

	got := bytes.Clone(first.Bytes)
	require.NoError(t, first.Release(len(got)))
	n := copy(reply.Bytes, data)
	_, err = reply.Commit(n)
	require.NoError(t, err)
	rest, err := io.ReadAll(to)
	require.NoError(t, err)
	require.True(t, bytes.Equal(data, append(got, rest...)))
	r.expect(from, data[:n])
}
