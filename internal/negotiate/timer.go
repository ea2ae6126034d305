package negotiate

import (
	"time"

	"github.com/rsock-go/rnet/internal/leaf/repeat"
)

// peerChecks is how many timers in a row make up a wait for the peer.
const peerChecks = 4

// afterRunning calls f once this process has run for about d. A pause of the
// process, in which the peer could not be heard, uses up only one.
func afterRunning(d time.Duration, f func()) (stop func()) {
	left := peerChecks
	return repeat.Every(d/peerChecks, func() bool {
		if left--; left == 0 {
			f()
		}
		return left > 0
	})
}
