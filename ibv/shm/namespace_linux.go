package shm

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/routes"
)

const dialerPrefix = "@rnet-shm/dialer/"

// A namespace names a network namespace, for as long as a socket holds it open.
type namespace string

// unknownNamespace stands for every namespace where /proc does not tell.
const unknownNamespace namespace = ""

// currentNamespace returns that of the calling thread. Other goroutines may run
// in other namespaces, so whatever depends on it is done before a call returns,
// or through a socket that was opened then.
func currentNamespace() namespace { return namespace(routes.Namespace()) }

// nameDialerSocket gives a dialer's socket an abstract name, which only its own
// namespace sees.
func nameDialerSocket(fd int) error {
	name := newToken()
	return systemError("bind", unix.Bind(fd, &unix.SockaddrUnix{Name: dialerPrefix + string(name[:])}))
}

// dialerName is the name of a link: that of the dialer's socket, as the kernel has it.
// get is Getsockname at the dialer, and Getpeername at the listener.
func (s *socket) dialerName(get func(fd int) (unix.Sockaddr, error)) (name token) {
	_ = s.file.Raw.Control(func(fd uintptr) {
		found, _ := get(int(fd))
		if addr, ok := found.(*unix.SockaddrUnix); ok && len(addr.Name) == len(dialerPrefix)+len(name) {
			if text, ok := strings.CutPrefix(addr.Name, dialerPrefix); ok {
				copy(name[:], text)
			}
		}
	})
	return s.linkName(name)
}

// openMarker returns a socket that serves only to be looked for by contains.
func openMarker() (*socket, error) {
	fd, err := openSocket(unix.SOCK_SEQPACKET)
	if err == nil {
		err = nameDialerSocket(fd)
	}
	if err != nil {
		closeAll(fd)
		return nil, err
	}
	return newSocket(fd, false)
}

// contains says whether a dialer's socket, filed under ns, is in the calling
// thread's namespace.
func (ns namespace) contains(s *socket) (found bool) {
	if ns != unknownNamespace {
		return true
	}
	probe, err := openSocket(unix.SOCK_SEQPACKET)
	if err != nil {
		return false
	}
	defer closeAll(probe)
	_ = s.file.Raw.Control(func(fd uintptr) {
		marked, err := unix.Getsockname(int(fd))
		found = err == nil && errors.Is(unix.Bind(probe, marked), unix.EADDRINUSE)
	})
	return found
}
