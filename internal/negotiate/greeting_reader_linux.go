package negotiate

import (
	"bytes"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// outlastLimit is about as long as the kernel would keep a closed socket
	// whose peer does not read.
	outlastLimit = 2 * time.Minute
	outlastLook  = 20 * time.Millisecond
)

// outlastGreeting readies tcp for Close. A greeting that a closed socket holds or
// receives draws a reset. So it drops one that has arrived, or else keeps the
// socket open in the background while a reset could still cost bytes.
func outlastGreeting(tcp *net.TCPConn) {
	control(tcp, func(fd int) {
		linger, err := unix.GetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER)
		if safeToClose(fd) || err != nil || linger.Onoff != 0 && linger.Linger == 0 {
			return
		}
		kept, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return
		}
		_ = unix.Shutdown(kept, unix.SHUT_WR)
		go func() {
			for polls := outlastLimit / outlastLook; polls > 0 && !safeToClose(kept); polls-- {
				time.Sleep(outlastLook)
			}
			_ = unix.Close(kept)
		}()
	})
}

// safeToClose reports that the greeting has been dropped, will not come, or can do no harm.
func safeToClose(fd int) bool {
	var front [greetingSize]byte
	n, _, err := unix.Recvfrom(fd, front[:], unix.MSG_PEEK|unix.MSG_DONTWAIT)
	if n == greetingSize && bytes.HasPrefix(front[:], []byte(greetingMagic)) {
		_, _, _ = unix.Recvfrom(fd, front[:], unix.MSG_DONTWAIT)
	}
	if err != unix.EAGAIN { //nolint:errorlint // a bare errno
		return true
	}
	unacknowledged, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
	return err != nil || unacknowledged == 0
}

// onEmptySocket runs f on an open socket that has nothing to read.
func onEmptySocket(f func(fd uintptr) bool) (bool, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(ends[0])
	defer unix.Close(ends[1])
	return f(uintptr(ends[0])), nil
}
