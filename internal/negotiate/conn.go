package negotiate

import (
	"net"
	"reflect"
	"syscall"

	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/rsock"
)

// maxWrappers ends the search through a wrapper that returns itself.
const maxWrappers = 64

// innermost follows NetConn methods, such as that of *tls.Conn. A nil pointer
// of any type wraps nothing.
func innermost(conn net.Conn) net.Conn {
	for range maxWrappers {
		if value := reflect.ValueOf(conn); value.Kind() == reflect.Pointer && value.IsNil() {
			return nil
		}
		wrapper, ok := conn.(interface{ NetConn() net.Conn })
		if !ok {
			break
		}
		conn = wrapper.NetConn()
	}
	return conn
}

// bareStream returns conn as a bare path, or nil.
func bareStream(conn net.Conn) *rsock.Conn {
	if held, ok := conn.(*holdingConn); ok {
		return held.Conn
	}
	stream, _ := conn.(*rsock.Conn)
	return stream
}

// A Lender is a connection that lends out its own buffers.
type Lender interface {
	Borrow() (rsock.SendBuffer, error)
	BorrowAtLeast(n int) (rsock.SendBuffer, error)
	PeekAtLeast(n int) (rsock.RecvBuffer, error)
}

// AsLender returns conn if it is one of ours that lends, and not a program's wrapper.
func AsLender(conn net.Conn) Lender {
	if anchored, ok := conn.(*anchor.Handle); ok && anchored != nil {
		return anchored
	}
	if stream := bareStream(conn); stream != nil {
		return stream
	}
	return nil
}

// StatsOf describes a connection that has a path, or may get one.
func StatsOf(conn net.Conn) (rsock.ConnStats, bool) {
	conn = innermost(conn)
	if anchored, ok := conn.(*anchor.Handle); ok {
		return anchor.ConnOf(anchored).Stats(), true
	}
	if stream := bareStream(conn); stream != nil {
		return stream.Stats(), true
	}
	return rsock.ConnStats{PeerUID: -1}, false
}

// TransportOf returns the transport under conn, and TCP for a stranger.
func TransportOf(conn net.Conn) Transport {
	conn = innermost(conn)
	if anchored, ok := conn.(*anchor.Handle); ok && anchor.ConnOf(anchored).OnPath() {
		return transportNamed(anchor.ConnOf(anchored).Transport())
	}
	if stream := bareStream(conn); stream != nil {
		return transportNamed(stream.Network())
	}
	return TCP
}

func transportNamed(name string) Transport {
	if name == SHM.String() {
		return SHM
	}
	return RDMA
}

// FallbackOf returns why conn has no path. It returns nil if it has one, or is a stranger.
func FallbackOf(conn net.Conn) *Fallback {
	if anchored, ok := innermost(conn).(*anchor.Handle); ok {
		return fallbackOfAnchored(anchor.ConnOf(anchored))
	}
	return fallbackByConn.find(plainConnOf(conn))
}

// plainConnOf returns the kernel's connection if that is all there is to conn, and else nil.
func plainConnOf(conn net.Conn) *net.TCPConn {
	switch conn := innermost(conn).(type) {
	case *net.TCPConn:
		return conn
	case *lateGreetingConn:
		return conn.greeting.tcp
	}
	return nil
}

func fallbackOfAnchored(conn *anchor.Conn) *Fallback {
	if conn.OnPath() {
		return nil
	}
	why := conn.Why()
	if fallback, ok := why.(*Fallback); ok { //nolint:errorlint // as the dial or the listener left it
		return fallback
	}
	return &Fallback{[]cause{causeOf(transportNamed(conn.Transport()), why)}}
}

// A holdingConn is a bare path that holds something else until Close.
type holdingConn struct {
	*rsock.Conn
	tcp     *net.TCPConn // on network tcp
	release func()       // may be called twice
}

func (c *holdingConn) Close() error {
	defer c.release()
	return c.Conn.Close()
}

type resettableConn interface {
	net.Conn
	SetLinger(sec int) error
}

// reset closes a connection at once, and leaves no TIME_WAIT behind.
func reset(conn resettableConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
}

// control runs f on a socket, unless it is closed.
func control(socket syscall.Conn, f func(fd int)) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}
