// Package pollfile waits for a descriptor in Go's poller, so that no thread is held.
package pollfile

import (
	"errors"
	"os"
	"syscall"
	"time"
)

// A File is a descriptor that the poller watches. Close returns only once no
// callback of Raw or Wait is running.
type File struct {
	*os.File
	Raw syscall.RawConn
}

// New takes over a non-blocking descriptor, and closes it if the poller refuses it.
func New(fd int, name string) (File, error) {
	file := os.NewFile(uintptr(fd), name)
	raw, err := file.SyscallConn()
	if err == nil {
		err = file.SetReadDeadline(time.Time{}) // fails for a file that is not watched
	}
	if err != nil {
		_ = file.Close()
		return File{}, err
	}
	return File{file, raw}, nil
}

// Wait calls done, and again whenever the descriptor becomes readable, until it
// reports true or Wake is called.
func (f File) Wait(done func(fd uintptr) bool) error {
	err := f.Raw.Read(done)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		// A Wake that this erases came during the present Wait.
		return f.SetReadDeadline(time.Time{})
	}
	return err
}

// Wake ends the present Wait or else the next, without a system call.
func (f File) Wake() { _ = f.SetReadDeadline(time.Unix(1, 0)) }
