package yield

import "golang.org/x/sys/unix"

// core lets another thread that waits for this core run.
func core() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
