package rnetgrpc

import (
	"math"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// setUserTimeout does nothing on a bare path, which has no socket. It fails only
// on a connection that has ended, and the next read or write reports that.
func setUserTimeout(conn net.Conn, timeout time.Duration) {
	socket, ok := conn.(syscall.Conn)
	if !ok || timeout <= 0 {
		return
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(userTimeoutOption(min(timeout.Milliseconds(), math.MaxInt32)).set)
	}
}

// A userTimeoutOption is in milliseconds.
type userTimeoutOption int

// set is known to package optiononly by its name.
func (ms userTimeoutOption) set(fd uintptr) {
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(ms))
}
