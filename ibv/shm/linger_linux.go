package shm

import "github.com/rsock-go/rnet/internal/leaf/repeat"

// withoutLingering runs a call that may drop the last reference to a file that the other end passed.
func withoutLingering(call func()) { repeat.Interrupting(call) }

// closePassed closes descriptors that came from the other end.
func closePassed(fds []int) {
	if len(fds) > 0 {
		withoutLingering(func() { closeAll(fds...) })
	}
}
