package anchor

import (
	"errors"
	"io"
	"math"
	"net"
	"os"
	"slices"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A kernelSocket uses its descriptor directly. Nobody else has the connection, so the
// number stays valid until Close. Whoever shares the socket may make it block.
type kernelSocket struct {
	Options
	tcp     *net.TCPConn
	raw     syscall.RawConn
	fd      int
	unwatch func()
	// linger is the program's, if lingerKnown. The kernel has it too, unless guarded.
	guarded, lingerKnown bool
	linger               int
	finished             bool
}

// NewSocket takes over tcp.
func NewSocket(tcp *net.TCPConn) (Socket, error) {
	s := &kernelSocket{Options: tcp, tcp: tcp}
	var err error
	if s.raw, err = tcp.SyscallConn(); err == nil {
		err = s.Control(func(fd uintptr) { s.fd = int(fd) })
	}
	return s, err
}

func (s *kernelSocket) KernelConn() *net.TCPConn { return s.tcp }

func (s *kernelSocket) Watch(report func(Events)) (err error) {
	s.unwatch, err = watchSocket(s.fd, report)
	return err
}

// transfer runs a call that returns a count, and names its failure.
func transfer(name string, call func() (int, error)) (int, error) {
	for {
		switch n, err := call(); {
		case err == nil:
			return n, nil
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.EAGAIN):
			return 0, ErrWouldBlock
		default:
			return 0, os.NewSyscallError(name, err)
		}
	}
}

func (s *kernelSocket) Read(p []byte) (int, error) { return s.receive(p, 0) }
func (s *kernelSocket) Peek(p []byte) (int, error) { return s.receive(p, unix.MSG_PEEK) }

func (s *kernelSocket) receive(p []byte, flags int) (int, error) {
	n, err := transfer("read", func() (int, error) {
		// unix.Recvfrom would allocate an address.
		n, _, errno := unix.Syscall6(unix.SYS_RECVFROM, uintptr(s.fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), uintptr(flags|unix.MSG_DONTWAIT), 0, 0)
		if errno != 0 {
			return 0, errno
		}
		return int(n), nil
	})
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (s *kernelSocket) Write(p []byte) (int, error) {
	return transfer("write", func() (int, error) { return unix.SendmsgN(s.fd, p, nil, nil, unix.MSG_DONTWAIT) })
}

func (s *kernelSocket) CloseWrite() error {
	err := unix.Shutdown(s.fd, unix.SHUT_WR)
	s.finished = err == nil
	return os.NewSyscallError("shutdown", err)
}

func (s *kernelSocket) TakeError() error {
	if errno, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_ERROR); err == nil && errno != 0 {
		return unix.Errno(errno)
	}
	return nil
}

func (s *kernelSocket) Unacknowledged() int {
	n, err := unix.IoctlGetInt(s.fd, unix.SIOCOUTQ)
	if err != nil {
		return math.MaxInt
	}
	return n
}

func (s *kernelSocket) Guard(on bool) {
	linger := s.Linger()
	if s.guarded = on; on {
		linger = 0
	}
	_ = s.tcp.SetLinger(linger)
}

// Linger asks the kernel once, since Control or the listener may have set it.
func (s *kernelSocket) Linger() int {
	if !s.lingerKnown {
		s.linger, s.lingerKnown = s.kernelLinger(), true
	}
	return s.linger
}

func (s *kernelSocket) kernelLinger() int {
	if linger, err := unix.GetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER); err == nil && linger.Onoff != 0 {
		return int(linger.Linger)
	}
	return -1
}

func (s *kernelSocket) RecheckLinger() {
	if !s.guarded {
		s.lingerKnown = false
	} else if linger := s.kernelLinger(); linger != 0 {
		s.linger = linger
		s.Guard(true)
	}
}

func (s *kernelSocket) Control(f func(fd uintptr)) error { return bare(s.raw.Control(f)) }

func (s *kernelSocket) File() (*os.File, error) {
	file, err := s.tcp.File()
	return file, bare(err)
}

func (s *kernelSocket) IsCopied() bool {
	var own, other unix.Stat_t
	entries, _ := os.ReadDir("/proc/self/fd")
	return unix.Fstat(s.fd, &own) == nil && slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		fd, _ := strconv.Atoi(entry.Name())
		return fd != s.fd && unix.Fstat(fd, &other) == nil && other.Dev == own.Dev && other.Ino == own.Ino
	})
}

// Abort connects to no address, which dissolves the connection.
func (s *kernelSocket) Abort() {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(s.fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
}

// MakeRoom sets the low-water mark for a moment. Unlike SO_RCVBUF, that leaves the buffer free to grow.
func (s *kernelSocket) MakeRoom(n int) {
	if mark, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT); err == nil && n > mark {
		_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, n)
		_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, mark)
	}
}

// Traffic takes the queues from the sequence numbers, in which a FIN counts as a byte.
func (s *kernelSocket) Traffic() Traffic {
	info := s.info()
	for {
		unread, _ := unix.IoctlGetInt(s.fd, unix.SIOCINQ)
		unacknowledged, _ := unix.IoctlGetInt(s.fd, unix.SIOCOUTQ)
		before := info
		if info = s.info(); info.Bytes_received != before.Bytes_received || info.Bytes_acked != before.Bytes_acked {
			continue
		}
		t := Traffic{int64(info.Bytes_received) - int64(unread), int64(info.Bytes_acked) + int64(unacknowledged), info.State == unix.BPF_TCP_CLOSE}
		bothFinished := info.State == unix.BPF_TCP_CLOSING || info.State == unix.BPF_TCP_LAST_ACK
		if bothFinished || info.State == unix.BPF_TCP_CLOSE_WAIT {
			t.Read--
		}
		if bothFinished || s.finished || info.State == unix.BPF_TCP_FIN_WAIT1 || info.State == unix.BPF_TCP_FIN_WAIT2 {
			t.Written--
		}
		return t
	}
}

func (s *kernelSocket) info() *unix.TCPInfo {
	info, _ := unix.GetsockoptTCPInfo(s.fd, unix.IPPROTO_TCP, unix.TCP_INFO) // zeros after an error
	return info
}

func (s *kernelSocket) SetLinger(sec int) error {
	if s.linger, s.lingerKnown = sec, true; s.guarded {
		return nil
	}
	return s.tcp.SetLinger(sec)
}

func (s *kernelSocket) Close() error {
	if s.unwatch != nil {
		s.unwatch()
	}
	return s.tcp.Close()
}
