package buffers

import "golang.org/x/sys/unix"

// memlockLimit is how many bytes the kernel lets this process pin.
func memlockLimit() uint64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return MaxMemory
	}
	return limit.Cur
}
