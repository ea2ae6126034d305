package yield

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestSlowYieldPausesYielding(t *testing.T) {
	for cost, pause := range map[time.Duration]time.Duration{
		slow - 1:         0,
		time.Millisecond: 256 * time.Millisecond,
		time.Hour:        longestPause,
	} {
		var clock time.Duration
		yields := 0
		g := guard{yield: func() { clock += cost; yields++ }, now: func() time.Duration { return clock }}
		assert.Equal(t, pause > 0, g.try(), cost)
		if pause > 0 {
			clock += pause - 1
			assert.False(t, g.try(), cost)
			assert.Equal(t, 1, yields, cost)
			clock++
		}
		g.try()
		assert.Equal(t, 2, yields, cost)
	}
}
