//go:build unix

package usage

import (
	"syscall"
	"time"
)

// CPU returns the user and system time of all threads since the process started.
func CPU() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // fails only on a bad argument
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
