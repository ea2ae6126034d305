package shm

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// A bell is the waiting half of a doorbell: an epoll instance, itself watched
// by Go's poller, to which the peer has added an eventfd of its own.
//
// The eventfd is never shared, so the waiting side cannot make a write to it
// block. It is never read either: each write is a new edge.
type bell struct {
	state *bellState
	fd    int
	file  pollfile.File
	seen  uint32
	// rang is hasRung, bound once so that wait allocates nothing.
	rang func(uintptr) bool
}

func (b *bell) open(state *bellState) error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return systemError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		closeAll(fd)
		return systemError("fcntl", err)
	}
	b.state, b.fd, b.rang = state, fd, b.hasRung
	b.file, err = pollable(fd)
	return err
}

// pollable hands a non-blocking descriptor to Go's poller, or closes it.
func pollable(fd int) (pollfile.File, error) {
	file, err := pollfile.New(fd, "shm")
	if err != nil {
		err = epollWatches.Reached(err)
	}
	return file, err
}

func (b *bell) hasRung(epoll uintptr) bool {
	if b.state.rings.Load() == b.seen {
		// gVisor wakes nobody for an epoll instance that is already ready, so the
		// last ring is taken off it before a sleep. A ring that goes with it has
		// been counted by then.
		var event [1]unix.EpollEvent
		_, _ = unix.EpollWait(int(epoll), event[:], 0)
	}
	rings := b.state.rings.Load()
	rang := rings != b.seen
	b.seen = rings
	return rang
}

func (b *bell) arm()    { b.state.armed.Store(1) }
func (b *bell) disarm() { b.state.armed.Store(0) }

// wait parks until the bell has rung, or wake was called, since the last wait.
func (b *bell) wait() error { return b.file.Wait(b.rang) }
func (b *bell) wake()       { b.file.Wake() }

// close is harmless for a bell that was never opened.
func (b *bell) close() { _ = b.file.Close() }

// claim disarms the bell, and says whether it falls to the caller to ring it.
func (s *bellState) claim() bool { return s.armed.Load() != 0 && s.armed.Swap(0) != 0 }

// A ringer is the other half of the peer's bell.
type ringer struct {
	state   *bellState
	eventfd int
}

func (r *ringer) open(state *bellState, epoll int) error {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return systemError("eventfd", err)
	}
	r.state, r.eventfd = state, fd
	err = unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET})
	if errors.Is(err, unix.EINVAL) {
		return violation("its doorbell is not an epoll instance")
	}
	if errors.Is(err, unix.ENOSPC) {
		return epollWatches.Reached(systemError("epoll_ctl", err))
	}
	return systemError("epoll_ctl", err)
}

// ring wakes the peer if it has armed its bell.
func (r *ringer) ring() {
	if r.state.armed.Load() != 0 {
		r.ringArmed()
	}
}

// ringArmed is apart so that ring is inlined.
func (r *ringer) ringArmed() {
	if r.state.claim() {
		r.state.rings.Add(1)
		one := uint64(1)
		_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(r.eventfd), uintptr(unsafe.Pointer(&one)), 8)
	}
}

func (r *ringer) close() {
	if r.state != nil {
		closeAll(r.eventfd)
	}
}
