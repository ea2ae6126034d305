package anchor

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// A watcher is an epoll instance and a goroutine, which last while the process
// has an anchor. Go's own poller wakes only a goroutine that waits for one socket.
type watcher struct {
	fd   int
	file pollfile.File
	// reports is guarded by watching.Mutex. Its keys are not used twice in a row, as descriptors are.
	reports map[int32]func(Events)
	lastKey int32
}

var watching struct {
	sync.Mutex
	*watcher
}

// watch calls report for each of a socket's events. It may do so once more after unwatch.
func watch(socket int, report func(Events)) (unwatch func(), err error) {
	watching.Lock()
	defer watching.Unlock()
	if watching.watcher == nil {
		if watching.watcher, err = startWatcher(); err != nil {
			return nil, err
		}
	}
	w := watching.watcher
	for w.lastKey++; w.reports[w.lastKey] != nil; {
		w.lastKey++
	}
	key := w.lastKey
	event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLOUT | unix.EPOLLRDHUP | unix.EPOLLET, Fd: key}
	if err := unix.EpollCtl(w.fd, unix.EPOLL_CTL_ADD, socket, &event); err != nil {
		w.stopIfUnused()
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	w.reports[key] = report
	return func() {
		watching.Lock()
		defer watching.Unlock()
		_ = unix.EpollCtl(w.fd, unix.EPOLL_CTL_DEL, socket, nil)
		delete(w.reports, key)
		w.stopIfUnused()
	}, nil
}

func startWatcher() (*watcher, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(fd, true) // pollfile.New fails without it
	file, err := pollfile.New(fd, "anchors")
	if err != nil {
		return nil, err
	}
	w := &watcher{fd: fd, file: file, reports: map[int32]func(Events){}}
	keepBlanks(true)
	go w.run()
	return w, nil
}

func (w *watcher) stopIfUnused() {
	if len(w.reports) == 0 {
		watching.watcher = nil
		_ = w.file.Close()
		keepBlanks(false)
	}
}

// run takes no lock within Raw.Read, which Close waits for.
func (w *watcher) run() {
	var events [128]unix.EpollEvent
	var n int
	const failed = unix.EPOLLERR | unix.EPOLLHUP // the first alone may be a timestamp in the error queue
	fetch := func(fd uintptr) bool {
		var err error
		n, err = unix.EpollWait(int(fd), events[:], 0)
		return n > 0 || err == unix.EINTR //nolint:errorlint // a bare errno
	}
	for w.file.Raw.Read(fetch) == nil {
		for _, event := range events[:max(n, 0)] {
			watching.Lock()
			report := w.reports[event.Fd]
			watching.Unlock()
			if report != nil {
				report(Events{
					Readable: event.Events&^unix.EPOLLOUT != 0,
					HungUp:   event.Events&(unix.EPOLLRDHUP|unix.EPOLLHUP) != 0,
					Failed:   event.Events&failed == failed,
				})
			}
		}
	}
}
