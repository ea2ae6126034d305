package stats

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSummarize(t *testing.T) {
	assert.Equal(t, Summary{}, Summarize(nil))
	assert.Equal(t, Summary{Median: 2, Min: 1, Max: 9, N: 3}, Summarize([]float64{9, 1, 2}))
	assert.Equal(t, Summary{Median: 3, Min: 1, Max: 9, N: 4}, Summarize([]float64{9, 4, 1, 2}))
}

func TestSpreadTakesTheFartherSide(t *testing.T) {
	for want, values := range map[float64][]float64{0.5: {9, 10, 15}, 0.8: {2, 10, 11}} {
		spread, defined := Summarize(values).Spread()
		assert.True(t, defined)
		assert.InDelta(t, want, spread, 1e-9)
	}
	for _, values := range [][]float64{nil, {3}, {0, 0, 1}} {
		_, defined := Summarize(values).Spread()
		assert.False(t, defined, values)
	}
}
