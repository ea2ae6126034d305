package negotiate

import (
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// boundAddr returns a socket's local address, or zero if it has none.
func boundAddr(fd int) netip.AddrPort {
	switch bound, _ := unix.Getsockname(fd); bound := bound.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(bound.Addr), uint16(bound.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(bound.Addr), uint16(bound.Port))
	}
	return netip.AddrPort{}
}

// peek waits for the front of the stream, copies it and leaves it there. It
// returns 0 only at the end of the stream.
func peek(tcp *net.TCPConn, p []byte) (n int, err error) {
	raw, waitErr := tcp.SyscallConn()
	if waitErr == nil {
		waitErr = raw.Read(func(fd uintptr) bool {
			n, _, err = unix.Recvfrom(int(fd), p, unix.MSG_PEEK|unix.MSG_DONTWAIT)
			return err != unix.EAGAIN //nolint:errorlint // a bare errno
		})
	}
	if waitErr != nil {
		return 0, waitErr
	}
	return max(n, 0), os.NewSyscallError("read", err)
}

// pollNow returns those of the wanted events that fd has, and any error or hang-up.
func pollNow(fd int, wanted int16) (events int16, err error) {
	polled := []unix.PollFd{{Fd: int32(fd), Events: wanted}}
	for {
		if _, err := unix.Poll(polled, 0); err != unix.EINTR { //nolint:errorlint // a bare errno
			return polled[0].Revents, err
		}
	}
}

// isIdle reports that the peer has not written, closed or reset, or that a listener's
// queue is empty. It leaves a pending error for the application to find.
func isIdle(tcp syscall.Conn) (quiet bool) {
	control(tcp, func(fd int) {
		events, err := pollNow(fd, unix.POLLIN)
		quiet = err == nil && events == 0
	})
	return quiet
}

// arrived counts the bytes that wait to be read. ended says that no more will follow them.
func arrived(tcp *net.TCPConn) (count int, ended bool) {
	ended = true
	control(tcp, func(fd int) {
		events, _ := pollNow(fd, unix.POLLRDHUP)
		ended = events != 0
		count, _ = unix.IoctlGetInt(fd, unix.SIOCINQ)
	})
	return count, ended
}

// isSevered reports that both directions have ended, which takes a reset or a
// timeout if this end has shut down neither. It leaves the error pending.
func isSevered(tcp *net.TCPConn) (severed bool) {
	control(tcp, func(fd int) {
		events, _ := pollNow(fd, 0)
		severed = events&unix.POLLHUP != 0
	})
	return severed
}

// ageOf returns how long ago a connection that has sent nothing was established.
func ageOf(tcp *net.TCPConn) (age time.Duration) {
	control(tcp, func(fd int) {
		info, _ := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO) // zeros after an error
		age = time.Duration(info.Last_data_sent) * time.Millisecond
	})
	return age
}

// queuedAt counts the connections in the kernel's queue.
func queuedAt(ln *net.TCPListener) (count int) {
	control(ln, func(fd int) {
		info, _ := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO) // zeros after an error
		count = int(info.Unacked)
	})
	return count
}

func setKernelBacklog(ln *net.TCPListener, backlog int) {
	control(ln, func(fd int) { _ = unix.Listen(fd, backlog) })
}

func optionIsOn(raw syscall.RawConn, level, option int) (on bool) {
	_ = raw.Control(func(fd uintptr) {
		value, err := unix.GetsockoptInt(int(fd), level, option)
		on = err == nil && value != 0
	})
	return on
}

// reusesPort reports that other listeners may get the port's connections.
func reusesPort(raw syscall.RawConn) bool { return optionIsOn(raw, unix.SOL_SOCKET, unix.SO_REUSEPORT) }

// isMultipath asks the socket, since package net falls back to plain TCP.
func isMultipath(raw syscall.RawConn) bool {
	var protocol int
	_ = raw.Control(func(fd uintptr) { protocol, _ = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PROTOCOL) })
	return protocol == unix.IPPROTO_MPTCP
}

// servesIPv6Only asks the socket, since Control may have overruled the network's name.
func servesIPv6Only(raw syscall.RawConn) bool {
	return optionIsOn(raw, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY)
}

// namespaceOf identifies the network namespace of a socket that the calling
// thread has made. It is zero where the kernel does not say.
func namespaceOf(raw syscall.RawConn) (id uint64) {
	_ = raw.Control(func(fd uintptr) { id = namespaceOfSocket(int(fd)) })
	return id
}

// processNamespace is that of the threads that no goroutine has locked, where
// later paths are made.
func processNamespace() uint64 {
	if id := knownNamespace.Load(); id != 0 {
		return id
	}
	found := make(chan uint64)
	go func() {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			found <- 0
			return
		}
		defer unix.Close(fd)
		found <- namespaceOfSocket(fd)
	}()
	knownNamespace.Store(<-found)
	return knownNamespace.Load()
}

var knownNamespace atomic.Uint64

func namespaceOfSocket(fd int) uint64 {
	id, _ := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	var stat unix.Stat_t
	if id == 0 && unix.Stat("/proc/thread-self/ns/net", &stat) == nil { // before Linux 5.14
		id = stat.Ino
	}
	return id
}
