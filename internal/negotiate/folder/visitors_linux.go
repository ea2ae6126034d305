package folder

import (
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/ration"
	"github.com/rsock-go/rnet/internal/leaf/repeat"
)

// maxVisitors bounds the knocks that a lobby holds, and maxWithdrawn those that it remembers.
const maxVisitors, maxWithdrawn = 1024, 4096

// visitors are the knocks at a lobby.
//
// Dialers in different networks can have the same flow, and any can name another's. So a
// knock does not show whose connection has arrived. A connection is greeted only if every
// knock that has named it still stands, since its own dialer's is among them.
type visitors struct {
	byDescriptor map[int]*visitor
	// byFlow has those that have named a flow, with or without its port, and have no answer.
	byFlow map[Flow][]*visitor
	// withdrawn says when a knock for a flow ended without a greeting.
	withdrawn map[Flow]time.Time
	// changed, unless nil, is closed when a visitor leaves its place in byFlow.
	changed chan struct{}
}

func newVisitors() visitors {
	return visitors{byDescriptor: map[int]*visitor{}, byFlow: map[Flow][]*visitor{}, withdrawn: map[Flow]time.Time{}}
}

type visitor struct {
	fd      int
	arrived time.Time
	// said is the kind of its last message, or zero.
	said byte
	flow Flow
	// posts count it as waiting.
	posts   []*Post
	promise *Promise
}

func (v *visitor) connected() bool { return v.said == saysConnected || v.said == saysBare }

func (l *lobby) letIn() {
	for range backlog + 1 {
		fd, _, err := unix.Accept4(l.socket, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		if err != nil {
			return
		}
		if !l.hasRoom(fd) || l.watch(fd) != nil {
			_ = unix.Close(fd)
			continue
		}
		v := &visitor{fd: fd, arrived: time.Now()}
		l.byDescriptor[fd] = v
		l.hear(v)
	}
}

// hasRoom leaves the last descriptors to the program. A knock is brief, so no link has to give way to it.
func (l *lobby) hasRoom(fd int) bool {
	return ration.NoteDescriptor(fd) == 0 && int64(len(l.byDescriptor)) < min(maxVisitors, ration.Descriptors.Share())
}

// hear reads at most three messages, since each must take the visitor further.
func (l *lobby) hear(v *visitor) {
	for {
		var buf [messageSize + 1]byte
		n, err := unix.Read(v.fd, buf[:])
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		switch kind, flow := decodeMessage(buf[:max(n, 0)]); {
		case kind == saysComing && v.said == 0:
			l.place(v, kind, flow.coming())
		case (kind == saysConnected || kind == saysBare) && v.said == saysComing && flow.Source.Port() != 0:
			if !l.expect(v, kind, flow) {
				_ = send(v.fd, disowns)
				l.dismiss(v)
				return
			}
		case n == 1+len(GreetingID{}) && buf[0] == saysGreeted:
			if v.promise != nil {
				v.promise.greetings = append(v.promise.greetings, GreetingID(buf[1:]))
			}
			l.dismiss(v) // which counts it out by what it said before
			v.said = saysGreeted
			return
		default:
			l.noteWithdrawal(v)
			l.dismiss(v)
			return
		}
	}
}

// expect has the listeners wait for a connection, unless it has gone elsewhere.
func (l *lobby) expect(v *visitor, kind byte, f Flow) bool {
	var posts []*Post
	for p := range l.posts {
		if p.service.serves(f.Destination) {
			posts = append(posts, p)
		}
	}
	if len(posts) == 0 || l.connections.lacks(f) {
		return false
	}
	l.place(v, kind, f)
	v.posts = posts
	for _, p := range posts {
		if kind == saysBare {
			p.bare.Add(1)
		}
		if (p.waiting.Add(1) == 1 || kind == saysBare) && p.onKnock != nil {
			p.onKnock()
		}
	}
	return true
}

func (l *lobby) place(v *visitor, kind byte, f Flow) {
	l.unplace(v)
	v.said, v.flow = kind, f
	l.byFlow[f] = append(l.byFlow[f], v)
}

func (l *lobby) unplace(v *visitor) {
	if l.byFlow[v.flow] = slices.DeleteFunc(l.byFlow[v.flow], func(other *visitor) bool { return other == v }); len(l.byFlow[v.flow]) == 0 {
		delete(l.byFlow, v.flow)
	}
	for _, p := range v.posts {
		if p.waiting.Add(-1); v.said == saysBare {
			p.bare.Add(-1)
		}
	}
	if v.posts = nil; l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

func (l *lobby) noteWithdrawal(v *visitor) {
	if v.connected() && v.promise == nil && len(l.withdrawn) < maxWithdrawn {
		l.withdrawn[v.flow] = time.Now()
	}
}

func (l *lobby) dismiss(v *visitor) {
	l.unplace(v)
	delete(l.byDescriptor, v.fd)
	// A child between fork and exec has the socket too, which would keep it watched and open.
	_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, v.fd, nil)
	_ = unix.Shutdown(v.fd, unix.SHUT_RDWR)
	_ = unix.Close(v.fd)
	if p := v.promise; p != nil {
		if p.standing--; p.standing == 0 {
			close(p.done)
		}
	}
}

// TurnAway ends every knock at this process, for the sake of their descriptors. It says whether there was any.
func (f *Folders) TurnAway() (freed bool) {
	f.posting.Lock()
	defer f.posting.Unlock()
	for _, l := range f.lobbies {
		l.mu.Lock()
		freed = freed || len(l.byDescriptor) > 0
		repeat.Interrupting(func() {
			for _, v := range l.byDescriptor {
				l.noteWithdrawal(v)
				l.dismiss(v)
			}
		})
		l.mu.Unlock()
	}
	return freed
}

func (l *lobby) expire(now time.Time) {
	for _, v := range l.byDescriptor {
		if now.Sub(v.arrived) > Lifetime {
			l.noteWithdrawal(v)
			repeat.Interrupting(func() { l.dismiss(v) })
		}
	}
	maps.DeleteFunc(l.withdrawn, func(_ Flow, at time.Time) bool { return now.Sub(at) > Lifetime })
}

// Promise tells the dialer of an accepted connection that a greeting comes, which it then
// must. If that dialer may be about to name its port, it waits until giveUp is closed,
// and then returns [ErrUnnamed].
func (p *Post) Promise(f Flow, giveUp <-chan struct{}) (*Promise, error) {
	l := p.lobby
	l.mu.Lock()
	defer l.mu.Unlock()
	for {
		l.catchUp()
		if _, gone := l.withdrawn[f]; gone || len(l.byFlow[f]) > 0 {
			if promise, err := l.promise(f); promise != nil || err != nil {
				return promise, err
			}
		}
		if len(l.byFlow[f.coming()]) == 0 {
			return nil, ErrNoKnock
		}
		select {
		case <-giveUp:
			return nil, ErrUnnamed
		default:
		}
		if l.changed == nil {
			l.changed = make(chan struct{})
		}
		changed := l.changed
		l.mu.Unlock()
		select {
		case <-changed:
		case <-giveUp:
		}
		l.mu.Lock()
	}
}

// promise returns neither if every knock has just been greeted elsewhere.
func (l *lobby) promise(f Flow) (*Promise, error) {
	_, gone := l.withdrawn[f]
	delete(l.withdrawn, f)
	p, all := &Promise{done: make(chan struct{})}, slices.Clone(l.byFlow[f])
	for _, v := range all {
		if gone = gone || send(v.fd, promises) != nil && !l.wasGreeted(v); gone || v.said == saysGreeted {
			continue
		}
		p.standing, p.Bare, v.promise = p.standing+1, p.Bare || v.said == saysBare, p
		l.unplace(v)
	}
	if !gone && p.standing == 0 {
		return nil, nil //nolint:nilnil // see above
	} else if !gone {
		return p, nil
	}
	repeat.Interrupting(func() {
		for _, v := range all {
			if l.byDescriptor[v.fd] == v {
				l.dismiss(v)
			}
		}
	})
	delete(l.withdrawn, f)
	return nil, ErrWithdrawn
}

// wasGreeted reads the last words of a visitor that takes no promise.
func (l *lobby) wasGreeted(v *visitor) bool {
	repeat.Interrupting(func() { l.hear(v) })
	return v.said == saysGreeted
}
