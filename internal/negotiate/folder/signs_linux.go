package folder

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"
)

// everyPort is no listener's.
const everyPort = 0

// intact reports that the folder still has every name that the lobby needs.
func (l *lobby) intact() bool {
	return l.socket >= 0 && l.fault.Load() == nil && l.door.countNames(l.key.path) > len(l.signs)
}

// update makes the folder show what the listeners on a port serve, and restores any name that is missing.
func (l *lobby) update(port uint16) {
	if !l.intact() {
		port = everyPort
	}
	if err := l.updateNames(port); err != nil {
		l.fault.Store(&err)
	} else {
		l.fault.Store(nil)
	}
}

func (l *lobby) updateNames(port uint16) error {
	d, err := openDir(l.key.path)
	if err != nil {
		return err
	}
	defer d.close()
	if len(l.posts) > 0 && (l.socket < 0 || l.door.countNames(l.key.path) == 0) {
		if err := l.renewSocket(d); err != nil {
			return err
		}
	}
	wanted := l.wantedSigns(port)
	for s := range l.signs {
		if (port == everyPort || port == s.addr.Port()) && !wanted[s] {
			d.remove(s.name())
			delete(l.signs, s)
		}
	}
	for s := range wanted {
		if err := unix.Linkat(d.fd, s.token.name(), d.fd, s.name(), 0); err != nil && !errors.Is(err, unix.EEXIST) {
			return folderError(l.key.path, err)
		}
		l.signs[s] = struct{}{}
	}
	return nil
}

func (l *lobby) wantedSigns(port uint16) map[sign]bool {
	wanted, addrs := map[sign]bool{}, l.addresses.current()
	for p := range l.posts {
		if port != everyPort && port != p.service.Addr.Port() {
			continue
		}
		for _, addr := range append(addrs, p.service.Addr.Addr()) {
			if dst := netip.AddrPortFrom(addr, p.service.Addr.Port()); Reaches(addr) && p.service.serves(dst) {
				wanted[sign{dst, l.door.token, p.service.Bare}] = true
			}
		}
	}
	return wanted
}

// renewSocket makes another, since a socket whose file has gone cannot be given a name again.
func (l *lobby) renewSocket(d dir) error {
	socket, door, err := d.listen()
	if err != nil {
		return err
	}
	if err := l.watch(socket); err != nil {
		d.remove(door.token.name())
		closePassed(socket)
		return folderError(l.key.path, err)
	}
	if l.socket >= 0 {
		_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, l.socket, nil)
		closePassed(l.socket)
	}
	l.socket, l.door = socket, door
	return nil
}
