package shm

import (
	"errors"
	"os"
	"runtime/debug"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// strictOvercommit says whether touching a hole in a memory file can raise
// SIGBUS. Its pages are charged one by one, and only this mode refuses a page.
func strictOvercommit() (bool, error) {
	mode, err := readProc("sys/vm/overcommit_memory")
	return mode == "2", err
}

// commit gives every page of a shared mapping its memory, and changes no byte.
func commit(pages []byte) error {
	err := unix.Madvise(pages, unix.MADV_POPULATE_WRITE)
	if err == nil || !errors.Is(err, unix.EFAULT) && !errors.Is(err, unix.ENOMEM) && touch(pages) {
		return nil
	}
	return commitLimit.Reached(unix.ENOMEM)
}

// touch stands in for MADV_POPULATE_WRITE before Linux 5.14. It writes, since
// the kernel may drop a page that was only read.
func touch(pages []byte) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { _ = recover() }() // nothing but a fault can stop the loop
	for i := 0; i < len(pages); i += os.Getpagesize() {
		(*atomic.Uint32)(unsafe.Pointer(&pages[i])).Add(0)
	}
	return true
}

// forbidHoles makes a region that both ends have mapped keep every page that it
// ever gets, and then commits its header.
func (l *link) forbidHoles(r *region, fd int) error {
	const seals = unix.F_SEAL_FUTURE_WRITE | unix.F_SEAL_SEAL
	_, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	// The peer may have been first. EINVAL comes from Linux before 5.1, which has
	// no such seal.
	if !errors.Is(err, unix.EINVAL) && !hasSeals(fd, seals) {
		return violation("it left the link's memory open to holes")
	}
	return l.provider.commit(r.headerPages)
}
