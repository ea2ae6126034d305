package repeat

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const interruptPeriod = time.Millisecond

// Interrupting runs a call that may drop the last reference to a file that
// another process passed. Anyone who can connect can pass a socket with SO_LINGER,
// and the kernel then holds the thread until a signal comes. So one is sent:
// SIGURG, which the runtime sends itself and every Go program tolerates.
func Interrupting(call func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread := unix.Gettid()
	defer Every(interruptPeriod, func() bool {
		_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
		return true
	})()
	call()
}
