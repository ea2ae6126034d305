package anchor

import (
	"errors"
	"io"
	"math"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// A kernelSocket uses its descriptor directly. Nobody else has the connection,
// so the number stays valid until Close.
type kernelSocket struct {
	Options
	tcp     *net.TCPConn
	fd      int
	unwatch func()
	// linger is the program's, if lingerKnown. The kernel has it too, unless guarded.
	guarded, lingerKnown bool
	linger               int
}

// NewSocket takes over tcp.
func NewSocket(tcp *net.TCPConn) (Socket, error) {
	s := &kernelSocket{Options: tcp, tcp: tcp}
	raw, err := tcp.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { s.fd = int(fd) })
	}
	return s, err
}

func (s *kernelSocket) Watch(report func(Events)) (err error) {
	s.unwatch, err = watch(s.fd, report)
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

func (s *kernelSocket) Read(p []byte) (int, error) {
	n, err := transfer("read", func() (int, error) { return unix.Read(s.fd, p) })
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (s *kernelSocket) Write(p []byte) (int, error) {
	return transfer("write", func() (int, error) { return unix.Write(s.fd, p) })
}

func (s *kernelSocket) CloseWrite() error {
	return os.NewSyscallError("shutdown", unix.Shutdown(s.fd, unix.SHUT_WR))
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
		s.linger, s.lingerKnown = -1, true
		if linger, err := unix.GetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER); err == nil && linger.Onoff != 0 {
			s.linger = int(linger.Linger)
		}
	}
	return s.linger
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
