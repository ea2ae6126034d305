//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A pollFile waits for a C library's descriptor in Go's poller. It owns a
// duplicate, so that each side closes its own. Close returns only once no
// callback of raw.Read is running.
type pollFile struct {
	*os.File
	raw syscall.RawConn
}

func newPollFile(fd int32, name string) (pollFile, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return pollFile{}, os.NewSyscallError("fcntl", err)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return pollFile{}, explainDescriptors(os.NewSyscallError("fcntl", err))
	}
	file := os.NewFile(uintptr(duplicate), name)
	raw, err := file.SyscallConn()
	if err == nil {
		// Fails if the poller did not take the descriptor.
		err = file.SetReadDeadline(noDeadline)
	}
	if err != nil {
		_ = file.Close()
		return pollFile{}, err
	}
	return pollFile{file, raw}, nil
}

var noDeadline, pastDeadline = time.Time{}, time.Unix(1, 0)
