package pollfile

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// A Set reports the events of many descriptors, where a File needs a goroutine for each.
// It has an epoll instance and one goroutine for as long as it watches anything.
// The zero value works.
type Set struct {
	// OnUse, if set, hears when the set stops or starts being empty.
	OnUse func(inUse bool)

	mu    sync.Mutex
	epoll *epoll
}

type epoll struct {
	fd   int
	file File
	// reports is guarded by Set.mu. Its keys are not used twice in a row, as descriptors are.
	reports map[int32]func(events uint32)
	lastKey int32
}

// Add calls report, which holds up all others, at each edge of fd's epoll events. It may
// do so once more after remove, which must come before fd is closed.
func (s *Set) Add(fd int, events uint32, report func(events uint32)) (remove func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.epoll == nil {
		if err := s.start(); err != nil {
			return nil, err
		}
	}
	e := s.epoll
	for e.lastKey++; e.reports[e.lastKey] != nil; {
		e.lastKey++
	}
	key := e.lastKey
	if err := unix.EpollCtl(e.fd, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: events | unix.EPOLLET, Fd: key}); err != nil {
		s.stopIfEmpty()
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	e.reports[key] = report
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		_ = unix.EpollCtl(e.fd, unix.EPOLL_CTL_DEL, fd, nil)
		delete(e.reports, key)
		s.stopIfEmpty()
	}), nil
}

func (s *Set) start() error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(fd, true) // New fails without it
	file, err := New(fd, "epoll")
	if err != nil {
		return os.NewSyscallError("epoll_ctl", err)
	}
	s.epoll = &epoll{fd: fd, file: file, reports: map[int32]func(uint32){}}
	if s.OnUse != nil {
		s.OnUse(true)
	}
	go s.run(s.epoll)
	return nil
}

func (s *Set) stopIfEmpty() {
	if len(s.epoll.reports) > 0 {
		return
	}
	_ = s.epoll.file.Close()
	if s.epoll = nil; s.OnUse != nil {
		s.OnUse(false)
	}
}

// run takes no lock within Raw.Read, which Close waits for.
func (s *Set) run(e *epoll) {
	var events [128]unix.EpollEvent
	var n int
	fetch := func(fd uintptr) bool {
		var err error
		n, err = unix.EpollWait(int(fd), events[:], 0)
		return n > 0 || err == unix.EINTR //nolint:errorlint // a bare errno
	}
	for e.file.Raw.Read(fetch) == nil {
		for _, event := range events[:max(n, 0)] {
			s.mu.Lock()
			report := e.reports[event.Fd]
			s.mu.Unlock()
			if report != nil {
				report(event.Events)
			}
		}
	}
}
