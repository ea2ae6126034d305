package shm

import (
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/yield"
)

const (
	spinTime = 100 * time.Microsecond
	// maxSpinRounds ends a spin where the clock stands still, as under synctest.
	maxSpinRounds = 1000
	// maxSpinPenalty makes a spinner that never wins try once in 256 chances.
	maxSpinPenalty = 8
)

// A spinner waits briefly without sleeping, for as long as that pays: each
// loss in a row doubles the chances that it lets pass.
type spinner struct {
	busy atomic.Bool
	// Guarded by busy.
	penalty, skips int
}

// begin says whether the caller should spin, in which case it must call run.
func (s *spinner) begin() bool {
	if !s.busy.CompareAndSwap(false, true) {
		return false
	}
	if s.skips > 0 {
		s.skips--
	} else if runtime.GOMAXPROCS(0) > 1 {
		return true
	}
	s.busy.Store(false)
	return false
}

// run says whether done came true in time. The work that it waits for may be
// queued behind it, in this process or on this core.
func (s *spinner) run(done func() bool) bool {
	defer s.busy.Store(false)
	for round, start := 0, time.Now(); round < maxSpinRounds && time.Since(start) < spinTime; round++ {
		runtime.Gosched()
		if yield.UnlessCrowded() == yield.Crowded {
			break
		}
		for range 64 {
			if done() {
				s.penalty = max(s.penalty-1, 0)
				return true
			}
		}
	}
	s.penalty = min(s.penalty+1, maxSpinPenalty)
	s.skips = 1<<s.penalty - 1
	return false
}

// sleepThread holds the thread for a moment of real time. A timer would never fire in a
// synctest bubble whose goroutines wait on descriptors.
func sleepThread(d time.Duration) {
	left := unix.NsecToTimespec(int64(d))
	for errors.Is(unix.Nanosleep(&left, &left), unix.EINTR) {
		continue
	}
}
