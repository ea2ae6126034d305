package credits_test

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/rsock/credits"
)

// TestMain fixes the seed, which -rapid.seed overrides.
func TestMain(m *testing.M) {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	leakcheck.Main(m)
}

func TestLastCreditsAreReserved(t *testing.T) {
	for _, c := range []struct {
		send, owed        int
		data, fin, giving bool
	}{
		{send: 3, data: true, fin: true},
		{send: 3, owed: 3, data: true, fin: true},
		{send: 2, fin: true},
		{send: 1},
		{send: 1, owed: 1, fin: true},
		{send: 1, owed: 4, fin: true, giving: true},
		{send: 0, owed: 8},
	} {
		for purpose, want := range map[credits.Purpose]bool{credits.Data: c.data, credits.Fin: c.fin, credits.Return: c.giving} {
			var counter credits.Counter
			counter.Init(8, 8)
			counter.Set(c.send, c.owed)
			assert.Equal(t, c.data, counter.Spare() > 0, "%+v", c)
			assert.Equal(t, want, counter.Allows(purpose), "%+v, purpose %d", c, purpose)
			returned, ok := counter.Spend(purpose)
			send, owed := counter.Load()
			assert.Equal(t, want, ok)
			if want {
				assert.Equal(t, []int{c.owed, c.send - 1, 0}, []int{returned, send, owed})
			} else {
				assert.Equal(t, []int{0, c.send, c.owed}, []int{returned, send, owed})
			}
		}
	}
}

func TestCounterHoldsThePeerToItsLimits(t *testing.T) {
	for _, offer := range []int{credits.Min, credits.Max} {
		var c credits.Counter
		c.Init(offer, offer)
		require.EqualError(t, c.Received(1), fmt.Sprintf("credits granted: %d, over the limit of %d", offer+1, offer))
		for range offer {
			require.NoError(t, c.Received(0))
		}
		require.ErrorContains(t, c.Received(0), "messages in flight")
		send, owed := c.Load()
		require.Equal(t, []int{offer, offer}, []int{send, owed})
	}
}

func TestConcurrentUseLosesNoCredit(t *testing.T) {
	const workers, rounds = 4, 5000
	var c credits.Counter
	c.Init(credits.Max, credits.Max)
	var returned atomic.Int64
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for range rounds {
				n, ok := c.Spend(credits.Data)
				returned.Add(int64(n))
				assert.True(t, ok)
				assert.NoError(t, c.Received(1))
			}
		})
	}
	wg.Wait()
	send, owed := c.Load()
	assert.Equal(t, credits.Max, send)
	assert.Equal(t, workers*rounds, int(returned.Load())+owed)
}

// The model counts from zero, and the windows from just short of a wrap.
func TestWindowsWrapAround(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		start := rapid.SampledFrom([]uint64{1 << 32, 1 << 63, math.MaxUint64}).Draw(t, "wrap") - rapid.Uint64Range(0, 300).Draw(t, "before")
		send, recv := credits.SendWindowAt(start, start), credits.RecvWindowAt(start, start, start)
		var consumed, sent, limit, advertised int
		limits := []int{0}
		t.Repeat(map[string]func(*rapid.T){
			"advertise": func(t *rapid.T) {
				size := rapid.IntRange(1, 400).Draw(t, "size")
				gain := consumed + size - advertised
				require.Equal(t, gain > 0 && (2*gain >= size || sent == advertised && gain >= size/4), recv.UpdateDue(size))
				advertised += max(gain, 0)
				require.Equal(t, start+uint64(advertised), recv.Advertise(size))
				require.False(t, recv.UpdateDue(size))
				limits = append(limits, advertised)
			},
			"hear a limit, perhaps a stale one": func(t *rapid.T) {
				heard := limits[len(limits)-1-rapid.IntRange(0, len(limits)-1).Draw(t, "age")]
				require.NoError(t, send.Extend(start+uint64(heard)))
				limit = max(limit, heard)
			},
			"send": func(t *rapid.T) {
				n := rapid.IntRange(0, limit-sent).Draw(t, "n")
				send.Spend(n)
				require.NoError(t, recv.Arrived(n))
				sent += n
			},
			"read": func(t *rapid.T) {
				n := rapid.IntRange(0, sent-consumed).Draw(t, "n")
				recv.Consumed(n)
				consumed += n
			},
			"break a limit": func(t *rapid.T) {
				require.ErrorContains(t, recv.Arrived(advertised-sent+1), "bytes sent into the window")
				require.ErrorContains(t, send.Extend(start+uint64(sent)+credits.MaxWindow+1), "window offered")
			},
			"": func(t *rapid.T) {
				require.Equal(t, []int{limit - sent, sent - consumed, advertised - sent}, []int{send.Room(), recv.Unread(), recv.Promised()})
			},
		})
	})
}
