package shm

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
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
	var returned atomic.Bool
	defer returned.Store(true)
	var interrupt func()
	interrupt = func() {
		if !returned.Load() {
			_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
			time.AfterFunc(interruptPeriod, interrupt)
		}
	}
	defer time.AfterFunc(interruptPeriod, interrupt).Stop()
	call()
}

// closePassed closes descriptors that came from the other end.
func closePassed(fds []int) {
	if len(fds) > 0 {
		withoutLingering(func() { closeAll(fds...) })
	}
}
