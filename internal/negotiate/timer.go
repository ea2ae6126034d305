package negotiate

import (
	"sync"
	"time"
)

// timerSlices is how many timers in a row make up a wait.
const timerSlices = 4

// afterRunning calls f once this process has run for about d. A pause of the
// process, in which the peer could not be heard, uses up only one slice.
func afterRunning(d time.Duration, f func()) (stop func()) {
	var (
		mu    sync.Mutex
		timer *time.Timer
		left  = timerSlices
	)
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(d/timerSlices, func() {
		mu.Lock()
		defer mu.Unlock()
		if left--; left == 0 {
			f()
		} else if left > 0 {
			timer.Reset(d / timerSlices)
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		left = 0
		timer.Stop()
	}
}
