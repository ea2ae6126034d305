package negotiate

import (
	"cmp"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const errDefaultTTL = restriction("this host's default TTL looks like a mark")

func ttlOption(ipv4 bool) (level, option int) {
	if ipv4 {
		return unix.IPPROTO_IP, unix.IP_TTL
	}
	return unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS
}

// checkMarkable fails on a host whose plain programs would seem to mark.
func checkMarkable(raw syscall.RawConn, ipv4 bool) (err error) {
	level, option := ttlOption(ipv4)
	_ = raw.Control(func(fd uintptr) {
		ttl, failure := unix.GetsockoptInt(int(fd), level, option)
		if err = os.NewSyscallError("getsockopt", failure); ttl > 128 && ttl <= markTTLs[mark{RDMA, ordinary}]+maxMarkHops {
			err = errDefaultTTL
		}
	})
	return err
}

// setMark marks a socket that has yet to connect.
func setMark(raw syscall.RawConn, ipv4 bool, m mark) error {
	level, option := ttlOption(ipv4)
	var err error
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, markTTLs[m]) })
	return cmp.Or(controlErr, os.NewSyscallError("setsockopt", err))
}

// clearMark gives a connected socket's later packets the default TTL.
func clearMark(tcp *net.TCPConn, ipv4 bool) {
	level, option := ttlOption(ipv4)
	control(tcp, func(fd int) { _ = unix.SetsockoptInt(fd, level, option, -1) })
}

// arrivalTTL returns the TTL of the packet that completed an accepted
// connection's handshake. Linux keeps it in the multicast TTL, for IP_PKTOPTIONS.
// A kernel that does not gives that option's default, 1.
func arrivalTTL(tcp *net.TCPConn, ipv4 bool) (ttl int) {
	level, option := unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS
	if ipv4 {
		level, option = unix.IPPROTO_IP, unix.IP_MULTICAST_TTL
	}
	control(tcp, func(fd int) { ttl, _ = unix.GetsockoptInt(fd, level, option) })
	return ttl
}
