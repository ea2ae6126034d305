package negotiate

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A listener may accept before its dialer has learned its own port, and so looks
// again after pauses that double from firstInvitationPoll.
const firstInvitationPoll, maxInvitationPoll = 20 * time.Microsecond, 2 * time.Millisecond

// An invitation is a socket named after a dialer's TCP connection. A listener connects
// to it before it greets. So the dialer can rule a greeting out at any moment, as its
// exit does, or else knows that one is coming. Once greeted, it keeps the invitation
// until it has tried for a path.
type invitation struct {
	fd int
	// foreign says that another socket has the name, where a listener may answer at any time.
	foreign bool
}

func invitationName(dialer, listener net.Addr) *unix.SockaddrUnix {
	f := flowOf(addrPortOf(dialer), addrPortOf(listener))
	return &unix.SockaddrUnix{Name: fmt.Sprintf("@rnet-invitation/%v/%08x", f.source, f.destination)}
}

func openUnixSocket() (int, error) {
	return unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

// invite returns nil if it fails.
func invite(tcp *net.TCPConn) *invitation {
	fd, err := openUnixSocket()
	if err != nil {
		return nil
	}
	if err := unix.Bind(fd, invitationName(tcp.LocalAddr(), tcp.RemoteAddr())); err != nil || unix.Listen(fd, 1) != nil {
		if _ = unix.Close(fd); errors.Is(err, unix.EADDRINUSE) {
			return &invitation{foreign: true}
		}
		return nil
	}
	return &invitation{fd: fd}
}

// withdraw is called once. i may be nil.
func (i *invitation) withdraw() (answered bool) {
	if i == nil || i.foreign {
		return i != nil
	}
	defer unix.Close(i.fd)
	_ = unix.Shutdown(i.fd, unix.SHUT_RD) // later connects are refused
	answer, _, err := unix.Accept4(i.fd, unix.SOCK_CLOEXEC)
	if err == nil {
		_ = unix.Close(answer)
	}
	return !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINVAL) // for want of a descriptor it cannot tell
}

// answerInvitation returns nil unless an accepted connection may be greeted, and then it
// must be. It waits for the invitation while mayCome holds. A Read of the answer ends
// when the invitation does.
func answerInvitation(tcp *net.TCPConn, mayCome func() bool) (answer *os.File) {
	fd, err := openUnixSocket()
	if err != nil {
		return nil
	}
	name := invitationName(tcp.RemoteAddr(), tcp.LocalAddr())
	for pause, again := firstInvitationPoll, true; ; pause = min(2*pause, maxInvitationPoll) {
		if err := unix.Connect(fd, name); err == nil {
			return os.NewFile(uintptr(fd), "invitation")
		} else if !errors.Is(err, unix.ECONNREFUSED) || !again {
			_ = unix.Close(fd)
			return nil
		}
		if again = mayCome(); again {
			_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(pause))), nil) // an idle runtime sleeps for whole milliseconds
		}
	}
}
