package anchor

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/engine/buffers"
)

func newStandIn() (*standIn, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	return &standIn{outer: fds[0], inner: fds[1]}, nil
}

// give returns how much of p the outer end can now read.
func (s *standIn) give(p []byte) int {
	if len(p) == 0 {
		return 0
	}
	n, _ := unix.SendmsgN(s.inner, p, nil, nil, unix.MSG_NOSIGNAL)
	return max(n, 0)
}

func (s *standIn) unread() int {
	n, _ := unix.IoctlGetInt(s.outer, unix.SIOCINQ)
	return n
}

// finish ends the stream after what was given. A Unix socket resets its peer if it
// is closed with bytes unread.
func (s *standIn) finish(reset bool) {
	if s.spent = true; !reset {
		_ = unix.Shutdown(s.inner, unix.SHUT_WR)
		return
	}
	_, _ = unix.SendmsgN(s.outer, []byte{0}, nil, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	_ = unix.Close(s.inner)
	s.inner = -1
}

// refuseWrites frees a function that waits for room.
func (s *standIn) refuseWrites() {
	s.spent = true
	_ = unix.Shutdown(s.inner, unix.SHUT_RDWR)
}

// written takes what has been written to the outer end, up to about one socket buffer.
func (s *standIn) written() []byte {
	n, _ := unix.IoctlGetInt(s.inner, unix.SIOCINQ)
	written := make([]byte, n)
	for taken := 0; taken < n; {
		got, _, _ := unix.Recvfrom(s.inner, written[taken:], unix.MSG_DONTWAIT)
		if got <= 0 {
			return written[:taken]
		}
		taken += got
	}
	return written
}

func (s *standIn) discardUnread() {
	block := buffers.GetBlock(buffers.MaxBlock)
	defer block.Free()
	for n := buffers.MaxBlock; n == buffers.MaxBlock; {
		n, _, _ = unix.Recvfrom(s.outer, block.Bytes, unix.MSG_DONTWAIT)
	}
}

func (s *standIn) close() {
	if closeDescriptor(s.outer); s.inner >= 0 {
		closeDescriptor(s.inner)
	}
}

// openBlank makes a socket with no name, to which nobody can send.
func openBlank() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

func closeDescriptor(fd int) { _ = unix.Close(fd) }

// isAsNew reports that a function has left no trace: no bytes, no shutdown and no blocking mode.
func (s *standIn) isAsNew() bool {
	ends := [...]unix.PollFd{{Fd: int32(s.outer), Events: unix.POLLIN}, {Fd: int32(s.inner), Events: unix.POLLIN}}
	n, err := unix.Poll(ends[:], 0)
	flags, _ := unix.FcntlInt(uintptr(s.outer), unix.F_GETFL, 0)
	return n == 0 && err == nil && flags&unix.O_NONBLOCK != 0
}
