package negotiate

import (
	"cmp"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A reservedPort keeps the kernel from picking a TCP port for anybody else.
type reservedPort struct {
	number uint16
	fd     int
	once   sync.Once
}

// reservePort takes a free port, which a socket may bind after sharePort.
func reservePort(ipv4 bool) (*reservedPort, error) {
	family, wildcard := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{})
	if ipv4 {
		family, wildcard = unix.AF_INET, &unix.SockaddrInet4{}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if !ipv4 {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0) // as package net's sockets
	}
	// Reuse comes after bind, so that the port picked is shared with nobody.
	err = cmp.Or(os.NewSyscallError("bind", unix.Bind(fd, wildcard)), allowReuse(fd))
	p := &reservedPort{fd: fd, number: boundAddr(fd).Port()}
	if err != nil || p.number == 0 {
		p.release()
		return nil, cmp.Or(err, os.NewSyscallError("getsockname", unix.EAFNOSUPPORT))
	}
	return p, nil
}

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

// lendTo binds another socket to the port.
func (p *reservedPort) lendTo(raw syscall.RawConn) error {
	err := sharePort(raw)
	controlErr := raw.Control(func(fd uintptr) {
		wildcard := unix.Sockaddr(&unix.SockaddrInet6{Port: int(p.number)})
		if boundAddr(int(fd)).Addr().Is4() {
			wildcard = &unix.SockaddrInet4{Port: int(p.number)}
		}
		err = cmp.Or(err, os.NewSyscallError("bind", unix.Bind(int(fd), wildcard)))
	})
	return cmp.Or(controlErr, err)
}

// release may be called twice, and on nil.
func (p *reservedPort) release() {
	if p != nil {
		p.once.Do(func() { _ = unix.Close(p.fd) })
	}
}

func allowReuse(fd int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
}

// sharePort lets a socket bind a reserved port.
func sharePort(raw syscall.RawConn) error {
	var err error
	controlErr := raw.Control(func(fd uintptr) { err = allowReuse(int(fd)) })
	return cmp.Or(controlErr, err)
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

// isIdle reports that the peer has not written, closed or reset. It leaves a
// pending error for the application to find.
func isIdle(tcp *net.TCPConn) (quiet bool) {
	control(tcp, func(fd int) {
		for {
			n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if err != unix.EINTR { //nolint:errorlint // a bare errno
				quiet = err == nil && n == 0
				return
			}
		}
	})
	return quiet
}

func setKernelBacklog(ln *net.TCPListener, backlog int) {
	control(ln, func(fd int) { _ = unix.Listen(fd, backlog) })
}

func optionIsOn(ln *net.TCPListener, level, option int) (on bool) {
	control(ln, func(fd int) {
		value, err := unix.GetsockoptInt(fd, level, option)
		on = err == nil && value != 0
	})
	return on
}

// reusesPort reports that other listeners may get the port's connections.
func reusesPort(ln *net.TCPListener) bool { return optionIsOn(ln, unix.SOL_SOCKET, unix.SO_REUSEPORT) }

// servesIPv6Only asks the socket, since Control may have overruled the network's name.
func servesIPv6Only(ln *net.TCPListener) bool {
	return optionIsOn(ln, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY)
}

// namespaceOf identifies the network namespace of a socket that the calling
// thread has made. It is zero where the kernel does not say.
func namespaceOf(raw syscall.RawConn) (id uint64) {
	_ = raw.Control(func(fd uintptr) { id, _ = unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE) })
	var stat unix.Stat_t
	if id == 0 && unix.Stat("/proc/thread-self/ns/net", &stat) == nil { // before Linux 5.14
		id = stat.Ino
	}
	return id
}
