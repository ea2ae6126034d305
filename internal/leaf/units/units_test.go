package units

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestScaleBytes(t *testing.T) {
	for n, want := range map[float64]string{0: "0B", 1023: "1023B", 1536: "1.5KiB", -2048: "-2KiB", math.MaxUint64: "16EiB"} {
		assert.Equal(t, want, fmt.Sprint(ScaleBytes(n)))
	}
}

func TestExactBytes(t *testing.T) {
	for n, want := range map[int64]string{0: "0 B", 1025: "1025 B", 3 << 19: "1536 KiB", 1 << 40: "1024 GiB"} {
		assert.Equal(t, want, ExactBytes(n))
	}
}
