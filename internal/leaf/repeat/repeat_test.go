package repeat_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/internal/leaf/repeat"
)

func TestCallsEndWithFalseOrStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var thrice, endless atomic.Int32
		defer repeat.Every(time.Second, func() bool { return thrice.Add(1) < 3 })()
		stop := repeat.Every(time.Second, func() bool { return endless.Add(1) > 0 })
		time.Sleep(5500 * time.Millisecond)
		stop()
		stop()
		time.Sleep(time.Minute)
		assert.EqualValues(t, 3, thrice.Load())
		assert.EqualValues(t, 5, endless.Load())
	})
}
