package shm

import (
	"crypto/rand"
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

const namespaceLink = "/proc/thread-self/ns/net"

// A namespace names a network namespace, for as long as a socket holds it open.
type namespace string

// unknownNamespace stands for every namespace where /proc does not tell.
const unknownNamespace namespace = ""

// namespacesHaveNames is false on older gVisor, which makes up one for each thread.
var namespacesHaveNames = sync.OnceValue(func() bool {
	var fs unix.Statfs_t
	return unix.Statfs(namespaceLink, &fs) == nil && fs.Type == unix.NSFS_MAGIC
})

// currentNamespace returns that of the calling thread. Other goroutines may run
// in other namespaces, so whatever depends on it is done before a call returns,
// or through a socket that was opened then.
func currentNamespace() namespace {
	var target [32]byte
	if n, err := unix.Readlink(namespaceLink, target[:]); err == nil && namespacesHaveNames() {
		return namespace(target[:n])
	}
	return unknownNamespace
}

// nameDialerSocket gives a dialer's socket an abstract name, which only its own
// namespace sees.
func nameDialerSocket(fd int) error {
	return systemError("bind", unix.Bind(fd, &unix.SockaddrUnix{Name: "@rnet-shm/dialer/" + rand.Text()}))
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
