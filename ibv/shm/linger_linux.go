package shm

import (
	"runtime"
	"sync"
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
	var (
		thread = unix.Gettid()
		mu     sync.Mutex
		timer  *time.Timer // nil once the call has returned
	)
	mu.Lock()
	timer = time.AfterFunc(interruptPeriod, func() {
		mu.Lock()
		defer mu.Unlock()
		if timer != nil {
			_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
			timer.Reset(interruptPeriod)
		}
	})
	mu.Unlock()

	call()

	mu.Lock()
	defer mu.Unlock()
	timer.Stop()
	timer = nil
}

// closePassed closes descriptors that came from the other end.
func closePassed(fds []int) {
	if len(fds) > 0 {
		withoutLingering(func() { closeAll(fds...) })
	}
}
