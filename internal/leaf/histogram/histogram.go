// Package histogram records durations in constant space, without allocating.
package histogram

import (
	"math"
	"math/bits"
	"time"
)

// precision gives 128 buckets to each power of two, so a bucket's middle is
// within 0.4% of any value in it.
const precision = 7

// Of is a histogram whose buckets are of type Count. It takes 29 KiB with
// uint32, which a run of hours can overflow.
type Of[Count uint32 | uint64] struct {
	buckets [(64 - precision) << precision]Count
	total   uint64
	longest time.Duration
}

// Add records a duration. A negative one counts as zero.
func (h *Of[Count]) Add(d time.Duration) {
	value := uint64(max(d, 0))
	shift := max(bits.Len64(value)-precision-1, 0)
	h.buckets[shift<<precision+int(value>>shift)]++
	h.total++
	h.longest = max(h.longest, d)
}

// Merge adds the durations of another histogram.
func (h *Of[Count]) Merge(other *Of[Count]) {
	for i, n := range &other.buckets {
		h.buckets[i] += n
	}
	h.total += other.total
	h.longest = max(h.longest, other.longest)
}

// Longest is exact.
func (h *Of[Count]) Longest() time.Duration { return h.longest }

// Quantile returns the duration that a fraction q of the samples do not exceed.
func (h *Of[Count]) Quantile(q float64) time.Duration {
	rank, seen := h.rank(q), uint64(0)
	for i, n := range &h.buckets {
		if seen += uint64(n); seen >= rank {
			shift := max(i>>precision-1, 0)
			low, width := time.Duration(i-shift<<precision)<<shift, time.Duration(1)<<shift
			return min(low+width/2, h.longest)
		}
	}
	return h.longest
}

// Resolves reports whether some sample ranks above quantile q: p99.9 takes
// 1,000 samples.
func (h *Of[Count]) Resolves(q float64) bool { return h.rank(q) < h.total }

func (h *Of[Count]) rank(q float64) uint64 {
	const roundingError = 1e-6
	return max(uint64(math.Ceil(q*float64(h.total)-roundingError)), 1)
}
