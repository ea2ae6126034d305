package histogram

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHistogramIsPreciseAtEveryScale(t *testing.T) {
	values := []time.Duration{math.MaxInt64}
	for d := time.Duration(1); d < math.MaxInt64/2; d += d/3 + 1 {
		values = append(values, d)
	}
	for _, d := range values {
		var h Of[uint32]
		h.Add(d)
		h.Add(d)
		require.True(t, h.Resolves(0.5))
		require.InEpsilon(t, float64(d), float64(h.Quantile(0.5)), 0.004)
		h.Add(math.MaxInt64) // so that the longest does not cap the median
		require.InEpsilon(t, float64(d), float64(h.Quantile(0.5)), 0.004)
	}
}

func TestQuantilesNeedEnoughSamples(t *testing.T) {
	var h, last Of[uint32]
	assert.False(t, h.Resolves(0.5))
	h.Add(-time.Second)
	for i := 2; i < 1000; i++ {
		h.Add(time.Duration(i) * time.Microsecond)
	}
	assert.False(t, h.Resolves(0.999))

	last.Add(time.Hour)
	h.Merge(&last)
	for q, want := range map[float64]float64{0.5: 500e3, 0.99: 990e3, 0.999: 999e3} {
		assert.True(t, h.Resolves(q))
		assert.InEpsilon(t, want, float64(h.Quantile(q)), 0.004)
	}
}

func TestQuantiles(t *testing.T) {
	var odd, all Of[uint64]
	for i := range time.Duration(10_000) {
		[]*Of[uint64]{&all, &odd}[i%2].Add((i + 1) * time.Microsecond)
	}
	all.Merge(&odd)
	for _, q := range []float64{0.001, 0.5, 0.99, 0.999} {
		assert.InEpsilon(t, q*1e7, float64(all.Quantile(q)), 0.01)
	}
	all.Add(time.Hour)
	assert.Equal(t, time.Hour, all.Longest())
}
