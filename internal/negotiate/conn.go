package negotiate

import (
	"net"
	"reflect"
	"runtime"
	"syscall"
	"weak"

	"github.com/rsock-go/rnet/internal/engine/stream"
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

// asConn and engineOf convert between the engine's streams and their public face.
func asConn(h *stream.Handle, err error) (*rsock.Conn, error) { return (*rsock.Conn)(h), err }
func engineOf(conn *rsock.Conn) *stream.Stream                { return (*stream.Handle)(conn).Stream() }

// StreamOf returns the stream under conn, or nil if it is not on shm or RDMA.
// Close conn, not the stream.
func StreamOf(conn net.Conn) *rsock.Conn { return AsStream(innermost(conn)) }

// AsStream is StreamOf for a connection that the program has not wrapped.
func AsStream(conn net.Conn) *rsock.Conn {
	if held, ok := conn.(*holdingConn); ok {
		return held.Conn
	}
	stream, _ := conn.(*rsock.Conn)
	return stream
}

// TransportOf returns the transport under conn, and TCP for a stranger.
func TransportOf(conn net.Conn) Transport {
	stream := StreamOf(conn)
	switch {
	case stream == nil:
		return TCP
	case stream.Network() == SHM.String():
		return SHM
	}
	return RDMA
}

// FallbackOf returns why conn stayed on kernel TCP. It returns nil if it did
// not, or is a stranger.
func FallbackOf(conn net.Conn) *Fallback {
	var tcp *net.TCPConn
	switch conn := innermost(conn).(type) {
	case *net.TCPConn:
		tcp = conn
	case *lateProofConn:
		tcp = conn.proof.tcp
	}
	value, _ := fallbackByConn.Load(weak.Make(tcp))
	why, _ := value.(*Fallback)
	return why
}

// A holdingConn is a stream that holds something else until Close.
type holdingConn struct {
	*rsock.Conn
	release func() // may be called twice
}

func (c *holdingConn) Close() error {
	defer c.release()
	return c.Conn.Close()
}

// holdPort keeps the source port of the TCP connection that stream replaced,
// since servers tell their clients apart by address.
func holdPort(stream *rsock.Conn, port *reservedPort) *holdingConn {
	// The stream, unlike its wrapper, is in use for as long as a call is blocked.
	cleanup := runtime.AddCleanup(stream, (*reservedPort).release, port)
	return &holdingConn{stream, func() {
		cleanup.Stop()
		port.release()
	}}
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

// copyAddrs gives stream the addresses of tcp.
func copyAddrs(conn *rsock.Conn, nw network, tcp *net.TCPConn) {
	local, _ := tcp.LocalAddr().(*net.TCPAddr)
	remote, _ := tcp.RemoteAddr().(*net.TCPAddr)
	engineOf(conn).Rename(stream.Names{Network: nw.name, Local: local, Remote: remote})
}

// control runs f on a socket, unless it is closed.
func control(socket syscall.Conn, f func(fd int)) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}
