//go:build !linux

package relay

import "errors"

// socketOf gives no socket here.

func (s *socket) read(uintptr, []byte) (int, error) {
	return 0, s.failure("read", errors.ErrUnsupported)
}

func (s *socket) write(uintptr, [][]byte) (int, error) {
	return 0, s.failure("write", errors.ErrUnsupported)
}
