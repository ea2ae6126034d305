package relay

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Whoever shares a socket may have made it block, so each call says that it must not.

// read gives no bytes and no error if it would block.
func (s *socket) read(fd uintptr, p []byte) (int, error) {
	for {
		switch n, _, errno := unix.Syscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), unix.MSG_DONTWAIT, 0, 0); {
		case errno == unix.EINTR:
		case errno == unix.EAGAIN:
			return 0, nil
		case errno != 0:
			return 0, s.failure("read", errno)
		case n == 0:
			return 0, errEnd
		default:
			return int(n), nil
		}
	}
}

// write takes what the socket has room for.
func (s *socket) write(fd uintptr, slices [][]byte) (int, error) {
	switch n, err := unix.SendmsgBuffers(int(fd), slices, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL); {
	case err == nil:
		return n, nil
	case errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR):
		return 0, nil
	default:
		return 0, s.failure("write", err)
	}
}
