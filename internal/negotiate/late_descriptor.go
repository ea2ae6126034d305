package negotiate

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"
)

// fileWait bounds how long File waits to learn whether a greeting comes.
const fileWait, filePoll = 2 * time.Second, 2 * time.Millisecond

var errGreetingDue = errors.New("the server has yet to send anything, and its first bytes may be rnet's greeting")

// dropArrivedGreeting reports whether all further bytes are the application's.
// It does not wait for the peer.
func (c *lateGreetingConn) dropArrivedGreeting() bool {
	if !c.settled.Load() && !isIdle(c.greeting.tcp) {
		_ = c.dropGreeting() // the next read reports it
	}
	return c.settled.Load()
}

// File fails, and the connection goes on, if a greeting may still come.
func (c *lateGreetingConn) File() (*os.File, error) {
	for end := time.Now().Add(c.fileWait); !c.dropArrivedGreeting() && isOpen(c.greeting.tcp); time.Sleep(filePoll) {
		if time.Now().After(end) {
			return nil, &net.OpError{Op: "file", Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: errGreetingDue}
		}
	}
	return c.greeting.tcp.File()
}

func (c *lateGreetingConn) SyscallConn() (syscall.RawConn, error) {
	raw, err := c.greeting.tcp.SyscallConn()
	if err != nil {
		return nil, err
	}
	return &lateRawConn{raw, c}, nil
}

type lateRawConn struct {
	syscall.RawConn
	conn *lateGreetingConn
}

func (r *lateRawConn) Control(f func(fd uintptr)) error {
	r.conn.dropArrivedGreeting()
	return r.RawConn.Control(f)
}

// Read shows f an empty socket until the server has sent something. In the real
// one a greeting could arrive just as f looks.
func (r *lateRawConn) Read(f func(fd uintptr) (done bool)) error {
	if !r.conn.dropArrivedGreeting() {
		var done bool
		var err error
		// The socket's own Read applies Close and the deadline.
		if rawErr := r.RawConn.Read(func(uintptr) bool { done, err = onEmptySocket(f); return true }); rawErr != nil || done {
			return rawErr
		}
		if err == nil {
			err = r.conn.dropGreeting()
		}
		if err != nil {
			return &net.OpError{Op: "raw-read", Net: "tcp", Source: r.conn.LocalAddr(), Addr: r.conn.RemoteAddr(), Err: bare(err)}
		}
	}
	return r.RawConn.Read(f)
}
