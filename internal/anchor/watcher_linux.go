package anchor

import (
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// watcher has every anchor of the process.
var watcher = pollfile.Set{OnUse: keepBlanks}

// watchSocket calls report for each of a socket's events. It may do so once more after unwatch.
func watchSocket(socket int, report func(Events)) (unwatch func(), err error) {
	const failed = unix.EPOLLERR | unix.EPOLLHUP // the first alone may be a timestamp in the error queue
	return watcher.Add(socket, unix.EPOLLIN|unix.EPOLLOUT|unix.EPOLLRDHUP, func(events uint32) {
		report(Events{
			Readable: events&^unix.EPOLLOUT != 0,
			HungUp:   events&(unix.EPOLLRDHUP|unix.EPOLLHUP) != 0,
			Failed:   events&failed == failed,
		})
	})
}
