// Package stats holds the figures of each round, and summarizes them over the rounds.
package stats

import (
	"math"
	"slices"
)

// A Summary describes the values that one figure took over the rounds.
type Summary struct {
	Median, Min, Max float64
	N                int
}

// Summarize returns the zero Summary for no values.
func Summarize(values []float64) Summary {
	n := len(values)
	if n == 0 {
		return Summary{}
	}
	sorted := slices.Sorted(slices.Values(values))
	return Summary{Median: (sorted[(n-1)/2] + sorted[n/2]) / 2, Min: sorted[0], Max: sorted[n-1], N: n}
}

// Spread is the greatest distance of a value from the median, as a fraction of
// the median. It is undefined for one value, or for a median of zero.
func (s Summary) Spread() (spread float64, defined bool) {
	if s.N < 2 || s.Median == 0 {
		return 0, false
	}
	return max(s.Max-s.Median, s.Median-s.Min) / math.Abs(s.Median), true
}

// Overlaps reports whether the two ranges share a value, in which case the
// rounds do not show a difference.
func (s Summary) Overlaps(other Summary) bool { return s.Min <= other.Max && other.Min <= s.Max }
