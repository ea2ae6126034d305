package negotiate

import (
	"time"

	"github.com/rsock-go/rnet/internal/leaf/repeat"
)

// timerSlices is how many timers in a row make up a wait.
const timerSlices = 4

// afterRunning calls f once this process has run for about d. A pause of the
// process, in which the peer could not be heard, uses up only one slice.
func afterRunning(d time.Duration, f func()) (stop func()) {
	left := timerSlices
	return repeat.Every(d/timerSlices, func() bool {
		if left--; left == 0 {
			f()
		}
		return left > 0
	})
}
