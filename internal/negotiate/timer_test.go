package negotiate

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAfterRunning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		defer afterRunning(4*time.Second, func() { calls.Add(1) })()
		stop := afterRunning(4*time.Second, func() { t.Error("it was stopped") })
		time.Sleep(4*time.Second - 1)
		assert.Zero(t, calls.Load())
		stop()
		time.Sleep(time.Hour)
		assert.EqualValues(t, 1, calls.Load())
	})
}

func TestDialersOwnPauseIsNotHeldAgainstThePeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		wait := (&attempt{dialer: new(dialer)}).startWait(t.Context())
		defer wait.cancel()
		<-wait.Done()
		assert.Equal(t, defaultNegotiationTimeout, wait.waitedInVain(wait.Err()))
		assert.Zero(t, wait.waitedInVain(context.Canceled))
		time.Sleep(30 * time.Second)
		assert.Zero(t, wait.waitedInVain(wait.Err()))
	})
}
