package folder

import (
	"cmp"
	"errors"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/pollfile"
	"github.com/rsock-go/rnet/internal/leaf/ration"
	"github.com/rsock-go/rnet/internal/leaf/repeat"
)

// lobbyDescriptors counts a lobby's socket, poller and table of connections.
const lobbyDescriptors = 3

// A lobby is the socket behind all the signs of a process's listeners, in one folder
// and one network namespace. It has one goroutine.
type lobby struct {
	key   lobbyKey
	token token
	// poller watches socket, addresses and the visitors. epoll is its descriptor.
	poller        pollfile.File
	epoll, socket int
	connections   connectionTable
	stopped       chan struct{}

	mu     sync.Mutex
	closed bool
	posts  map[*Post]struct{}
	signs  map[sign]struct{}
	// addresses is opened for the first wildcard listener.
	addresses *addressWatch
	visitors
}

// A Post is one listener's part in a lobby.
type Post struct {
	folders *Folders
	lobby   *lobby
	service Service
	// waiting counts the knocks whose connections have yet to be answered for.
	waiting atomic.Int32
	onKnock func()
}

// Post puts up the signs of a listener in the calling thread's network namespace.
func (f *Folders) Post(path string, s Service) (*Post, error) {
	var netns unix.Stat_t
	_ = unix.Stat("/proc/thread-self/ns/net", &netns) // a kernel without it has only one
	key := lobbyKey{path, netns.Ino}
	f.posting.Lock()
	defer f.posting.Unlock()
	l := f.lobbies[key]
	if l == nil {
		var err error
		if l, err = openLobby(key); err != nil {
			return nil, err
		}
		if f.lobbies == nil {
			f.lobbies = map[lobbyKey]*lobby{}
		}
		f.lobbies[key] = l
	}
	p := &Post{folders: f, lobby: l, service: s}
	if err := l.add(p); err != nil {
		p.leave()
		return nil, err
	}
	return p, nil
}

// Close takes the signs down. p may be nil.
func (p *Post) Close() {
	if p != nil {
		p.folders.posting.Lock()
		defer p.folders.posting.Unlock()
		p.leave()
	}
}

func (p *Post) leave() {
	l := p.lobby
	l.mu.Lock()
	delete(l.posts, p)
	_ = l.updateSigns()
	last := len(l.posts) == 0
	l.closed = last
	l.mu.Unlock()
	if last {
		delete(p.folders.lobbies, l.key)
		l.close()
	}
}

// OnKnock has f called whenever Expects turns true. f must not block. p may be nil.
func (p *Post) OnKnock(f func()) {
	if p != nil {
		p.lobby.mu.Lock()
		defer p.lobby.mu.Unlock()
		p.onKnock = f
	}
}

// Expects reports that a dialer waits for the listener to take its connection. p may be nil.
func (p *Post) Expects() bool { return p != nil && p.waiting.Load() > 0 }

func openLobby(key lobbyKey) (*lobby, error) {
	d, err := openDir(key.path)
	if err != nil {
		return nil, err
	}
	defer d.close()
	d.sweep()
	socket, door, err := d.listen()
	if err != nil {
		return nil, err
	}
	l := &lobby{
		key: key, token: door.token, socket: socket, stopped: make(chan struct{}),
		posts: map[*Post]struct{}{}, signs: map[sign]struct{}{}, visitors: newVisitors(),
	}
	if err := l.openPoller(); err != nil {
		d.remove(l.token.name())
		closePassed(socket)
		return nil, folderError(key.path, err)
	}
	l.connections = openConnectionTable()
	ration.Descriptors.Charge(lobbyDescriptors)
	go l.serve()
	return l, nil
}

func (l *lobby) openPoller() (err error) {
	if l.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	if err := cmp.Or(unix.SetNonblock(l.epoll, true), l.watch(l.socket)); err != nil {
		_ = unix.Close(l.epoll)
		return err
	}
	l.poller, err = pollfile.New(l.epoll, "lobby")
	return err
}

// watch reports only changes, so that a knock for which there is no descriptor costs no time.
func (l *lobby) watch(fd int) error {
	return unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(fd)})
}

func (l *lobby) add(p *Post) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p.service.Addr.Addr().IsUnspecified() && l.addresses == nil {
		w, err := watchAddresses()
		if err != nil {
			return folderError(l.key.path, err)
		}
		if err := l.watch(w.fd); err != nil {
			_ = unix.Close(w.fd)
			return folderError(l.key.path, err)
		}
		l.addresses = w
		ration.Descriptors.Charge(1)
	}
	l.posts[p] = struct{}{}
	return l.updateSigns()
}

// updateSigns makes the folder show what the listeners serve.
func (l *lobby) updateSigns() error {
	wanted, addrs := map[sign]bool{}, l.addresses.current()
	for p := range l.posts {
		for _, addr := range append(addrs, p.service.Addr.Addr()) {
			if dst := netip.AddrPortFrom(addr, p.service.Addr.Port()); Reaches(addr) && p.service.serves(dst) {
				wanted[sign{dst, l.token, p.service.Bare}] = true
			}
		}
	}
	d, err := openDir(l.key.path)
	if err != nil {
		return err
	}
	defer d.close()
	for s := range l.signs {
		if !wanted[s] {
			d.remove(s.name())
			delete(l.signs, s)
		}
	}
	for s := range wanted {
		if _, up := l.signs[s]; up {
			continue
		}
		if failure := unix.Linkat(d.fd, l.token.name(), d.fd, s.name(), 0); failure != nil {
			err = folderError(l.key.path, failure)
		} else {
			l.signs[s] = struct{}{}
		}
	}
	return err
}

func (l *lobby) serve() {
	defer close(l.stopped)
	for {
		err := l.poller.Raw.Read(func(uintptr) bool {
			l.mu.Lock()
			defer l.mu.Unlock()
			return l.catchUp()
		})
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		} else if err != nil {
			l.mu.Lock()
			repeat.Interrupting(func() { l.expire(time.Now()) })
			l.mu.Unlock()
		}
	}
}

// catchUp handles what has happened so far. Under a flood it stops early, and says so.
func (l *lobby) catchUp() (more bool) {
	if l.closed {
		return false
	}
	repeat.Interrupting(func() { // a visitor's messages may carry descriptors
		var events [64]unix.EpollEvent
		for range 2 * backlog / len(events) {
			n, err := unix.EpollWait(l.epoll, events[:], 0)
			for _, event := range events[:max(n, 0)] {
				l.handle(int(event.Fd))
			}
			if more = n > 0 || errors.Is(err, unix.EINTR); !more {
				return
			}
		}
	})
	return more
}

func (l *lobby) handle(fd int) {
	switch {
	case fd == l.socket:
		l.letIn()
	case l.addresses != nil && fd == l.addresses.fd:
		l.addresses.update()
		_ = l.updateSigns() // the next change tries again
	case l.byDescriptor[fd] != nil:
		l.hear(l.byDescriptor[fd])
	}
}

func (l *lobby) close() {
	if d, err := openDir(l.key.path); err == nil {
		d.remove(l.token.name())
		d.close()
	}
	_ = l.poller.Close()
	<-l.stopped
	l.mu.Lock()
	defer l.mu.Unlock()
	repeat.Interrupting(func() {
		for _, v := range l.byDescriptor {
			l.dismiss(v)
		}
		_ = unix.Close(l.socket)
	})
	_ = unix.Close(int(l.connections))
	ration.Descriptors.Give(lobbyDescriptors)
	if l.addresses != nil {
		_ = unix.Close(l.addresses.fd)
		ration.Descriptors.Give(1)
	}
}
