package shm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/internal/limit"
)

// violation describes a breach of the protocol by the peer. It matches EPROTO.
func violation(format string, args ...any) error {
	return fmt.Errorf("shm peer broke the protocol: %s: %w", fmt.Sprintf(format, args...), unix.EPROTO)
}

// invalid describes a caller's mistake. It matches EINVAL.
func invalid(format string, args ...any) error {
	return fmt.Errorf("shm: %s: %w", fmt.Sprintf(format, args...), unix.EINVAL)
}

// exhausted describes a queue or a count that the caller has overrun. It matches ENOMEM.
func exhausted(format string, args ...any) error {
	return fmt.Errorf("shm: %s: %w", fmt.Sprintf(format, args...), unix.ENOMEM)
}

// systemError wraps a failed call, and names the limit behind it if it has one.
func systemError(call string, err error) error {
	return limit.ExplainDescriptors(os.NewSyscallError(call, err))
}

// outOfDescriptors includes ETOOMANYREFS, which descriptors in flight give.
func outOfDescriptors(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ETOOMANYREFS)
}
