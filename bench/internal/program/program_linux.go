package program

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func diesWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }

// CPU returns the user and system time of all its threads so far.
func (p *Program) CPU() (time.Duration, error) {
	const schedulerClock = 2
	clock := int32(^p.cmd.Process.Pid<<3 | schedulerClock) // as clock_getcpuclockid(3) makes it
	var t unix.Timespec
	err := unix.ClockGettime(clock, &t)
	return time.Duration(t.Nano()), err
}
