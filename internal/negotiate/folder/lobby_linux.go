package folder

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/pollfile"
	"github.com/rsock-go/rnet/internal/leaf/ration"
	"github.com/rsock-go/rnet/internal/leaf/repeat"
)

const (
	// lobbyDescriptors counts a lobby's socket, poller and table of connections.
	lobbyDescriptors = 3
	// tick is how often it looks at its names and at the age of its knocks. A user has
	// too few inotify instances for each of its containers to take one.
	tick = time.Second
)

// A lobby is the socket behind all the signs of a process's listeners, in one folder
// and one network namespace. It has one goroutine.
type lobby struct {
	key lobbyKey
	// poller watches socket, addresses and the visitors. epoll is its descriptor.
	poller      pollfile.File
	epoll       int
	connections connectionTable
	stopped     chan struct{}
	// fault is why some sign is missing, or nil. It changes under mu.
	fault atomic.Pointer[error]

	mu     sync.Mutex
	closed bool
	// socket is negative until the folder has allowed one. door is its name and file.
	socket int
	door   Door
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
	// waiting counts the knocks whose connections have yet to be answered for, and bare those that forbid TCP.
	waiting, bare atomic.Int32
	onKnock       func()
}

// Post puts up the signs of a listener in the calling thread's network namespace, and keeps
// them up. A folder that cannot be used yet is no error here: see [Post.Err].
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
	l.update(p.service.Addr.Port())
	last := len(l.posts) == 0
	l.closed = last
	l.mu.Unlock()
	if last {
		delete(p.folders.lobbies, l.key)
		l.close()
	}
}

// Err says why the signs are not up at present. p may be nil.
func (p *Post) Err() error {
	if p != nil {
		if err := p.lobby.fault.Load(); err != nil {
			return *err
		}
	}
	return nil
}

// OnKnock has f called whenever Expects or ExpectsBare turns true. f must not block. p may be nil.
func (p *Post) OnKnock(f func()) {
	if p != nil {
		p.lobby.mu.Lock()
		defer p.lobby.mu.Unlock()
		p.onKnock = f
	}
}

// Expects reports that a dialer waits for the listener to take its connection. p may be nil.
func (p *Post) Expects() bool { return p != nil && p.waiting.Load() > 0 }

// ExpectsBare is Expects for a dialer that forbids TCP.
func (p *Post) ExpectsBare() bool { return p != nil && p.bare.Load() > 0 }

func openLobby(key lobbyKey) (*lobby, error) {
	// Never again: two processes that each took the other's names for dead would not stop.
	sweep(key.path)
	l := &lobby{
		key: key, socket: -1, stopped: make(chan struct{}),
		posts: map[*Post]struct{}{}, signs: map[sign]struct{}{}, visitors: newVisitors(),
	}
	if err := l.openPoller(); err != nil {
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
	if err := unix.SetNonblock(l.epoll, true); err != nil {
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
	l.update(p.service.Addr.Port())
	return nil
}

func (l *lobby) serve() {
	defer close(l.stopped)
	for {
		_ = l.poller.SetReadDeadline(time.Now().Add(tick))
		var err error
		for err == nil {
			err = l.poller.Raw.Read(func(uintptr) bool {
				l.mu.Lock()
				defer l.mu.Unlock()
				return l.catchUp()
			})
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
		l.mu.Lock()
		if l.expire(time.Now()); !l.intact() {
			l.update(everyPort)
		}
		l.mu.Unlock()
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
		l.update(everyPort)
	case l.byDescriptor[fd] != nil:
		l.hear(l.byDescriptor[fd])
	}
}

func (l *lobby) close() {
	if d, err := openDir(l.key.path); err == nil {
		d.remove(l.door.token.name())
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
