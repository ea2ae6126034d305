package shm

import (
	"errors"
	"io"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// A socket is a Unix socket in Go's poller.
type socket struct {
	file pollfile.File
	// passCred says that SO_PEERCRED cannot be believed, so messages bring their
	// sender's credentials. sender has those of the last, and belongs to the reader.
	passCred bool
	sender   *unix.Ucred
	// sameUser is set in the rendezvous, if the peer runs as this process's user.
	sameUser bool
	// process is the peer, once it has been admitted.
	process ibv.Process
	// need is what this end tells in the introduction, and peerNeed what it has heard.
	need, peerNeed need
	// unwatch is set while the provider's watcher has the socket.
	unwatch func()
	// venue is the listener's address, if the socket is that of an [ibv.Venue].
	venue netip.AddrPort
}

func openSocket(kind int) (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, systemError("socket", err)
}

// newSocket takes over fd, even when it fails.
func newSocket(fd int, passCred bool) (*socket, error) {
	file, err := pollfile.New(fd, "shm")
	if err != nil {
		return nil, epollWatches.Reached(err)
	}
	return &socket{file: file, passCred: passCred}, nil
}

// send never waits. The socket has room for a whole rendezvous.
func (s *socket) send(message []byte, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	var err error
	if s.file.Raw.Control(func(fd uintptr) {
		err = unix.Sendmsg(int(fd), message, rights, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	}) != nil || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		return io.EOF
	}
	return systemError("sendmsg", err)
}

// receive waits for a message. It gives io.EOF if the peer has left or the
// socket was shut down. The caller closes the descriptors, even after an error.
func (s *socket) receive() (message []byte, fds []int, err error) {
	message = make([]byte, maxHelloSize)
	// With room for one too many, a short list means that this end had no room.
	rights := make([]byte, unix.CmsgSpace(4*(helloDescriptors+1)))
	if s.passCred {
		rights = append(rights, make([]byte, unix.CmsgSpace(unix.SizeofUcred))...)
	}
	var n, rightsLen, flags int
	if waitErr := s.file.Raw.Read(func(fd uintptr) bool {
		withoutLingering(func() { // descriptors that do not fit are dropped here
			n, rightsLen, flags, _, err = unix.Recvmsg(int(fd), message, rights, unix.MSG_CMSG_CLOEXEC|unix.MSG_DONTWAIT)
		})
		return !errors.Is(err, unix.EAGAIN)
	}); waitErr != nil {
		return nil, nil, waitErr
	}
	if err != nil && !errors.Is(err, unix.ECONNRESET) {
		return nil, nil, systemError("recvmsg", err)
	}
	controls, _ := unix.ParseSocketControlMessage(rights[:rightsLen])
	s.sender = nil
	for i := range controls {
		if sender, err := unix.ParseUnixCredentials(&controls[i]); err == nil {
			s.sender = sender
		}
		passed, _ := unix.ParseUnixRights(&controls[i])
		fds = append(fds, passed...)
	}
	switch {
	case n <= 0:
		return nil, fds, io.EOF
	case flags&unix.MSG_CTRUNC != 0 && len(fds) < helloDescriptors:
		return nil, fds, systemError("recvmsg", unix.EMFILE)
	}
	return message[:n], fds, nil
}

// awaitMessage says whether receive would return at once, after waiting up to
// timeout for that. It looks even if the time ran out in a pause of this process.
func (s *socket) awaitMessage(timeout time.Duration) bool {
	_ = s.file.SetReadDeadline(time.Now().Add(timeout))
	_ = s.file.Raw.Read(func(fd uintptr) bool { return ready(fd, unix.POLLIN) })
	_ = s.file.SetReadDeadline(time.Time{})
	return s.reports(unix.POLLIN)
}

// hungUp asks the kernel, which knows of a death before any goroutine does.
func (s *socket) hungUp() bool { return s.reports(unix.POLLRDHUP) }

// reports is also true of a socket that is closed.
func (s *socket) reports(events int16) bool {
	result := true
	_ = s.file.Raw.Control(func(fd uintptr) { result = ready(fd, events) })
	return result
}

func ready(fd uintptr, events int16) bool {
	for {
		poll := [1]unix.PollFd{{Fd: int32(fd), Events: events}}
		if n, err := unix.Poll(poll[:], 0); !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

// shutdown takes effect even while a forked child holds a copy of the socket.
func (s *socket) shutdown() {
	_ = s.file.Raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
}

// stopReading ends the present receive or accept, waits for it, and fails later ones.
func (s *socket) stopReading() {
	s.file.Wake()
	_ = s.file.Raw.Read(func(uintptr) bool { return true })
}

// close also drops the descriptors in unread messages. That falls to the file's
// last user, so a reader is seen out first.
func (s *socket) close() {
	if s.unwatch != nil {
		s.unwatch()
	}
	s.shutdown()
	s.stopReading()
	withoutLingering(func() { _ = s.file.Close() })
}

func (s *socket) peerCredentials() (credentials *unix.Ucred, err error) {
	if closed := s.file.Raw.Control(func(fd uintptr) {
		credentials, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); closed != nil {
		return nil, closed
	}
	return credentials, systemError("getsockopt", err)
}

func (s *socket) accept() (*socket, error) {
	var conn int
	var err error
	if closed := s.file.Raw.Read(func(fd uintptr) bool {
		conn, _, err = unix.Accept4(int(fd), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		// The kernel looks for a descriptor before it looks for a dialer.
		return !errors.Is(err, unix.EAGAIN) && (!outOfDescriptors(err) || ready(fd, unix.POLLIN))
	}); closed != nil {
		return nil, closed
	}
	if err != nil {
		return nil, systemError("accept4", err)
	}
	if s.passCred {
		enablePassCred(conn)
	}
	accepted, err := newSocket(conn, s.passCred)
	if err == nil {
		accepted.venue = s.venue
	}
	return accepted, err
}
