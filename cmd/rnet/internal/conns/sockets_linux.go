package conns

import (
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A tcpSocket is what the kernel knows of a connection.
type tcpSocket struct {
	ends
	state                tcpState
	sendQueue, recvQueue int
	// written and read are nil if the kernel has not said.
	written, read *uint64
	counted       time.Time
}

type tcpState uint8

var stateNames = map[tcpState]string{
	unix.BPF_TCP_ESTABLISHED: "ESTAB", unix.BPF_TCP_SYN_SENT: "SYN-SENT", unix.BPF_TCP_SYN_RECV: "SYN-RECV",
	unix.BPF_TCP_FIN_WAIT1: "FIN-WAIT-1", unix.BPF_TCP_FIN_WAIT2: "FIN-WAIT-2", unix.BPF_TCP_CLOSE_WAIT: "CLOSE-WAIT",
	unix.BPF_TCP_LAST_ACK: "LAST-ACK", unix.BPF_TCP_CLOSING: "CLOSING",
}

func (s tcpState) String() string { return stateNames[s] }

// sendsFIN and gotFIN say where the kernel's counts have a FIN, which is no byte of the program's.
func (s tcpState) sendsFIN() bool {
	return s == unix.BPF_TCP_FIN_WAIT1 || s == unix.BPF_TCP_CLOSING || s == unix.BPF_TCP_LAST_ACK
}

func (s tcpState) gotFIN() bool {
	return s == unix.BPF_TCP_CLOSE_WAIT || s == unix.BPF_TCP_CLOSING || s == unix.BPF_TCP_LAST_ACK
}

func lessFIN(count uint64, hasFIN bool) uint64 {
	if hasFIN && count > 0 {
		return count - 1
	}
	return count
}

func newSocket(e ends, state tcpState, sendQueue, recvQueue uint32) *tcpSocket {
	return &tcpSocket{
		ends: e, state: state,
		sendQueue: int(lessFIN(uint64(sendQueue), state.sendsFIN())), recvQueue: int(lessFIN(uint64(recvQueue), state.gotFIN())),
	}
}

// A socketTable has a network namespace's connections, by inode.
type socketTable map[uint64]*tcpSocket

// socketTables reads each namespace's table once.
type socketTables struct {
	mu          sync.Mutex
	byNamespace map[uint64]*sharedTable
}

type sharedTable struct {
	sync.Mutex
	socketTable
}

// finder looks for a process's sockets in its namespace, and then in ours, from where
// it may have been handed a listener. It returns nil for one that is in neither.
func (t *socketTables) finder(p *process) func(inode uint64) (*tcpSocket, error) {
	theirs := sync.OnceValues(func() (socketTable, error) { return t.of(p) })
	ours := sync.OnceValue(func() socketTable {
		self, err := openSelf()
		if err != nil {
			return nil
		}
		defer self.close()
		table, _ := t.of(self)
		return table
	})
	return func(inode uint64) (*tcpSocket, error) {
		table, err := theirs()
		if socket := table[inode]; socket != nil || err != nil {
			return socket, err
		}
		return ours()[inode], nil
	}
}

func openSelf() (*process, error) {
	folder, err := unix.Open("/proc/self", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	return &process{folder: folder}, err
}

// of keeps no failure, since that may be p's alone.
func (t *socketTables) of(p *process) (socketTable, error) {
	namespace, err := p.open("ns/net")
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	id := inodeOf(namespace)
	t.mu.Lock()
	if t.byNamespace == nil {
		t.byNamespace = map[uint64]*sharedTable{}
	}
	if t.byNamespace[id] == nil {
		t.byNamespace[id] = new(sharedTable)
	}
	shared := t.byNamespace[id]
	t.mu.Unlock()

	shared.Lock()
	defer shared.Unlock()
	if shared.socketTable == nil {
		if shared.socketTable, err = diagTable(namespace); err != nil {
			shared.socketTable, err = procTable(p)
		}
	}
	return shared.socketTable, err
}

func inodeOf(file *os.File) uint64 {
	var stat unix.Stat_t
	_ = unix.Fstat(int(file.Fd()), &stat)
	return stat.Ino
}

// netlinkIn makes a socket of a network namespace. To enter another than ours takes CAP_SYS_ADMIN.
func netlinkIn(namespace *os.File) (fd int, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // a thread that cannot come home ends with this goroutine
		var home *os.File
		if home, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			runtime.UnlockOSThread()
			return
		}
		defer home.Close()
		away := inodeOf(home) != inodeOf(namespace)
		if away {
			err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
			away = err == nil
		}
		if err == nil {
			fd, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
		}
		if !away || unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
	}()
	<-done
	return fd, err
}
