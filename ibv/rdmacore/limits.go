//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/limit"
)

// libraryDescriptors is the most that the libraries need at once to find and
// open a device.
const libraryDescriptors = 4

// unlessOutOfDescriptors checks a failure that the libraries give no cause for.
// Without descriptors they report no library, no driver or no device.
func unlessOutOfDescriptors(err error) error {
	for range libraryDescriptors {
		fd, probe := unix.Eventfd(0, unix.EFD_CLOEXEC)
		if probe != nil {
			if probe = limit.ExplainDescriptors(probe); limit.Named(probe) {
				return probe
			}
			break
		}
		defer func() { _ = unix.Close(fd) }()
	}
	return err
}

func limited(resource int) bool {
	var allowed unix.Rlimit
	return unix.Getrlimit(resource, &allowed) != nil || allowed.Cur != unix.RLIM_INFINITY
}

// explainMapping names the limit behind a failure of mmap.
func explainMapping(errno error) error {
	err := os.NewSyscallError("mmap", errno)
	switch {
	case errors.Is(err, syscall.EAGAIN): // after mlockall
		return lockedMemoryError(err)
	case !errors.Is(err, syscall.ENOMEM):
		return err
	case limited(unix.RLIMIT_AS):
		return &ibv.LimitError{Limit: "address space", Remedy: "raise RLIMIT_AS (ulimit -v)", Err: err}
	case limited(unix.RLIMIT_DATA):
		return &ibv.LimitError{Limit: "address space", Remedy: "raise RLIMIT_DATA (ulimit -d)", Err: err}
	}
	return &ibv.LimitError{Limit: "memory or mappings", Remedy: "free memory, or raise vm.max_map_count", Err: err}
}

// explainPinning names the limit behind a failure to make a region or a queue.
// With a limit of zero the kernel says EPERM.
func explainPinning(err error) error {
	switch noMemory := errors.Is(err, syscall.ENOMEM); {
	case (noMemory || errors.Is(err, syscall.EPERM)) && limited(unix.RLIMIT_MEMLOCK):
		return lockedMemoryError(err)
	case noMemory:
		return &ibv.LimitError{Limit: "device memory or queues", Remedy: "use fewer connections on this adapter, or free memory", Err: err}
	}
	return err
}

func lockedMemoryError(err error) error {
	if !errors.Is(err, syscall.ENOMEM) {
		err = fmt.Errorf("%w: %w", err, syscall.ENOMEM)
	}
	return &ibv.LimitError{Limit: "locked memory", Remedy: "RLIMIT_MEMLOCK may be too low: raise it (ulimit -l)", LockedMemory: true, Err: err}
}
