package folder

import (
	"errors"
	"fmt"
	"math"

	"golang.org/x/sys/unix"
)

// countNames returns how many the door's file has, or 0 if its own has gone from the
// folder. A process that may not look any more takes it that none is missing.
func (d Door) countNames(path string) int {
	var stat unix.Stat_t
	switch err := unix.Lstat(path+"/"+d.token.name(), &stat); {
	case err == nil && idOf(&stat) == d.file:
		return int(stat.Nlink)
	case err == nil, errors.Is(err, unix.ENOENT):
		return 0
	}
	return math.MaxInt
}

// Socket connects to the door.
func (e Entrance) Socket() (fd int, err error) {
	d, err := openDir(e.Path)
	if err != nil {
		return -1, err
	}
	defer d.close()
	n, err := d.node(e.Door.token.name())
	if err == nil {
		defer n.close()
		if err = errReplaced; n.id == e.Door.file {
			fd, err = n.connect(unix.SOCK_SEQPACKET)
		}
	}
	if err != nil {
		return -1, fmt.Errorf("cannot reach the listener's socket in the shared folder %s: %w", e.Path, err)
	}
	return fd, nil
}

// OpenDoorway makes a door in a folder.
func OpenDoorway(path string) (*Doorway, error) {
	d, err := openDir(path)
	if err != nil {
		return nil, err
	}
	defer d.close()
	socket, door, err := d.listen()
	if err != nil {
		return nil, err
	}
	return &Doorway{door, path, socket}, nil
}

// Socket gives the listening socket away.
func (w *Doorway) Socket() (fd int, err error) {
	if fd, w.socket = w.socket, -1; fd < 0 {
		return -1, unix.EADDRINUSE
	}
	return fd, nil
}

// Lost reports that no dialer can find the door any more. w may be nil.
func (w *Doorway) Lost() bool { return w != nil && w.Door.countNames(w.path) == 0 }

// Close removes the door's name. w may be nil.
func (w *Doorway) Close() {
	if w == nil {
		return
	}
	if d, err := openDir(w.path); err == nil {
		d.remove(w.Door.token.name())
		d.close()
	}
	if fd, err := w.Socket(); err == nil {
		closePassed(fd)
	}
}
