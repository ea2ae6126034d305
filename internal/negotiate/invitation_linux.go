package negotiate

import (
	"errors"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// A listener may accept before its dialer has learned its own port, and so looks
// again after pauses that double from firstInvitationPoll.
const firstInvitationPoll, maxInvitationPoll = 20 * time.Microsecond, 2 * time.Millisecond

// An invitation is a socket named after a dialer's TCP connection. A listener sends
// it a datagram before it greets. So the dialer can rule a greeting out at any
// moment, as its exit does, or else knows that one is coming.
type invitation struct{ fd int }

func invitationName(dialer, listener net.Addr) *unix.SockaddrUnix {
	f := flowOf(addrPortOf(dialer), addrPortOf(listener))
	return &unix.SockaddrUnix{Name: fmt.Sprintf("@rnet-invitation/%v/%08x", f.source, f.destination)}
}

func openDatagramSocket() (int, error) {
	return unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

// invite returns nil if it fails.
func invite(tcp *net.TCPConn) *invitation {
	fd, err := openDatagramSocket()
	if err != nil {
		return nil
	}
	if unix.Bind(fd, invitationName(tcp.LocalAddr(), tcp.RemoteAddr())) != nil {
		_ = unix.Close(fd)
		return nil
	}
	return &invitation{fd}
}

// withdraw is called once. i may be nil.
func (i *invitation) withdraw() (answered bool) {
	if i == nil {
		return false
	}
	defer unix.Close(i.fd)
	_ = unix.Shutdown(i.fd, unix.SHUT_RD) // later datagrams fail at their sender
	n, _ := unix.Read(i.fd, make([]byte, 1))
	return n > 0
}

// answerInvitation reports whether an accepted connection may be greeted, and then
// it must be. It waits for the invitation for as long as mayCome holds.
func answerInvitation(tcp *net.TCPConn, mayCome func() bool) bool {
	fd, err := openDatagramSocket()
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	name := invitationName(tcp.RemoteAddr(), tcp.LocalAddr())
	for pause, again := firstInvitationPoll, true; ; pause = min(2*pause, maxInvitationPoll) {
		if err := unix.Sendto(fd, []byte{1}, unix.MSG_NOSIGNAL, name); !errors.Is(err, unix.ECONNREFUSED) || !again {
			return err == nil
		}
		if again = mayCome(); again {
			_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(pause))), nil) // an idle runtime sleeps for whole milliseconds
		}
	}
}
