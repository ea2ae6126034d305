package shm

import (
	"sync/atomic"

	"github.com/rsock-go/rnet/internal/leaf/race"
)

// The race detector sees no order through mapped memory. As package syscall
// does for descriptors, one word stands for all traffic between ends that share
// a process.
var traffic atomic.Uint64

func raceRelease() {
	if race.Enabled {
		traffic.Add(1)
	}
}

func raceAcquire() {
	if race.Enabled {
		traffic.Load()
	}
}
