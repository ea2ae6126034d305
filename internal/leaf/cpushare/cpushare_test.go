package cpushare

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestGaugeFollowsGOMAXPROCSOnceItsReadingIsOld(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3))
	g := NewGauge((&meter{quota: quota}).measure)
	g.Refresh()
	runtime.GOMAXPROCS(5)
	g.due.Add(1000 * int64(maxAge))
	g.Refresh()
	assert.Equal(t, 3, g.Share().Processors)
	g.due.Store(0)
	g.Refresh()
	assert.Equal(t, 5, g.Share().Processors)
}
