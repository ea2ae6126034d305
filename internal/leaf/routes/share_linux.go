package routes

import (
	"sync"

	"golang.org/x/sys/unix"
)

const namespaceLink = "/proc/thread-self/ns/net"

// namespacesHaveNames is false on older gVisor, which makes up one for each thread.
var namespacesHaveNames = sync.OnceValue(func() bool {
	var fs unix.Statfs_t
	return unix.Statfs(namespaceLink, &fs) == nil && fs.Type == unix.NSFS_MAGIC
})

// Namespace names the calling thread's network namespace, for as long as a socket
// holds that open. It returns "" where /proc does not tell.
func Namespace() string {
	var target [32]byte
	if n, err := unix.Readlink(namespaceLink, target[:]); err == nil && namespacesHaveNames() {
		return string(target[:n])
	}
	return ""
}

type sharedTable struct {
	*Table
	users int
}

var (
	sharedMu sync.Mutex
	shared   = map[string]*sharedTable{}
)

// Share is Open for a table that is kept. Those of one namespace use one descriptor
// between them, if it has a name.
func Share() (*Table, error) {
	ns := Namespace()
	sharedMu.Lock()
	defer sharedMu.Unlock()
	s := shared[ns]
	if s == nil {
		t, err := Open()
		if t.fd < 0 || ns == "" {
			return t, err
		}
		s = &sharedTable{Table: t}
		shared[ns] = s
	}
	s.users++
	return &Table{fd: s.fd, asking: s.asking, release: func() {
		sharedMu.Lock()
		defer sharedMu.Unlock()
		if s.users--; s.users == 0 {
			delete(shared, ns)
			s.Close()
		}
	}}, nil
}
