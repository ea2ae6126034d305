package shm

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/repeat"
)

const interruptPeriod = time.Millisecond

// withoutLingering runs a call that may drop the last reference to a file that
// the other end passed. Anyone who can connect can pass a socket with SO_LINGER,
// and the kernel then holds the thread until a signal comes. So one is sent:
// SIGURG, which the runtime sends itself and every Go program tolerates.
func withoutLingering(call func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread := unix.Gettid()
	defer repeat.Every(interruptPeriod, func() bool {
		_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
		return true
	})()
	call()
}

// closePassed closes descriptors that came from the other end.
func closePassed(fds []int) {
	if len(fds) > 0 {
		withoutLingering(func() { closeAll(fds...) })
	}
}
