package negotiate

import (
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A tcpOnlyOption ties a connection to kernel TCP once Control has changed it.
type tcpOnlyOption struct {
	name          string
	level, option int
	word          int // which 32 bits of the value to compare
}

var tcpOnlyOptions = [...]tcpOnlyOption{
	// These choose or guard the packets' way, which another transport would bypass.
	{"SO_MARK", unix.SOL_SOCKET, unix.SO_MARK, 0},
	{"SO_BINDTODEVICE", unix.SOL_SOCKET, unix.SO_BINDTODEVICE, 0},
	{"SO_DONTROUTE", unix.SOL_SOCKET, unix.SO_DONTROUTE, 0},
	{"IP_OPTIONS", unix.IPPROTO_IP, unix.IP_OPTIONS, 0},
	{"IP_TRANSPARENT", unix.IPPROTO_IP, unix.IP_TRANSPARENT, 0},
	{"IPV6_TRANSPARENT", unix.IPPROTO_IPV6, unix.IPV6_TRANSPARENT, 0},
	// A mark would take their place.
	{"IP_TTL", unix.IPPROTO_IP, unix.IP_TTL, 0},
	{"IPV6_UNICAST_HOPS", unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, 0},
	// Keys cannot be read back, but the socket is charged for their memory.
	{"TCP_MD5SIG, a TCP-AO key, a filter or an IPv6 header", unix.SOL_SOCKET, unix.SO_MEMINFO, unix.SK_MEMINFO_OPTMEM},

	// These hold back the handshake or the greeting.
	{"TCP_FASTOPEN_CONNECT", unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT, 0},
	{"TCP_DEFER_ACCEPT", unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, 0},
	{"TCP_QUICKACK", unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0},
	{"TCP_CORK", unix.IPPROTO_TCP, unix.TCP_CORK, 0},
	{"TCP_REPAIR", unix.IPPROTO_TCP, unix.TCP_REPAIR, 0},
	{"SO_RCVLOWAT", unix.SOL_SOCKET, unix.SO_RCVLOWAT, 0},
}

// read returns zero for an option that the socket does not have.
func (o tcpOnlyOption) read(fd int) uint32 {
	var value [16]uint32
	size := uint32(unsafe.Sizeof(value))
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(o.level), uintptr(o.option),
		uintptr(unsafe.Pointer(&value)), uintptr(unsafe.Pointer(&size)), 0)
	return value[o.word]
}

// watchControl runs the program's Control on a new socket. needsTCP says what it
// did there that keeps the socket's connections on kernel TCP.
func watchControl(raw syscall.RawConn, run func() error) (needsTCP, err error) {
	var before [len(tcpOnlyOptions)]uint32
	_ = raw.Control(func(fd uintptr) {
		for i, option := range tcpOnlyOptions {
			before[i] = option.read(int(fd))
		}
	})
	if err := run(); err != nil {
		return nil, err
	}
	_ = raw.Control(func(fd uintptr) {
		if local := boundAddr(int(fd)); local.Port() != 0 || local.IsValid() && !local.Addr().IsUnspecified() {
			needsTCP = restriction("Control bound the socket")
		}
		for i, option := range tcpOnlyOptions {
			if needsTCP == nil && option.read(int(fd)) != before[i] {
				needsTCP = restriction("Control set " + option.name)
			}
		}
	})
	return needsTCP, nil
}

// inspectAdopted says what keeps the connections of a listening socket on kernel TCP.
// It compares the socket with a new one of its kind.
func inspectAdopted(raw syscall.RawConn) (needsTCP error) {
	_ = raw.Control(func(adopted uintptr) {
		fd := int(adopted)
		family, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
		protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
		fresh, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, protocol)
		if err != nil {
			needsTCP = os.NewSyscallError("socket", err)
			return
		}
		defer unix.Close(fresh)
		if namespaceOfSocket(fd) != namespaceOfSocket(fresh) {
			needsTCP = restriction("the socket is in another network namespace")
		}
		for _, option := range tcpOnlyOptions {
			if needsTCP == nil && option.read(fd) != option.read(fresh) {
				needsTCP = restriction("the socket has " + option.name)
			}
		}
	})
	return needsTCP
}
