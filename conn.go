package rnet

import (
	"io"
	"net"
	"reflect"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/rsock"
)

// Conn is what every connection of the networks tcp, rdma and shm implements:
// the methods of *net.TCPConn that need no descriptor. Assert this type where
// a program asserted *net.TCPConn. A connection of network "tcp" that may yet get
// a path is no *net.TCPConn, even while [TransportOf] gives [TCP].
//
// On network "tcp" the options apply to the TCP connection and to each of its
// paths, and after a positive SetLinger, Close waits as TCP's does. Unless TCP is
// forbidden, such a connection also has the methods SyscallConn and File. File
// puts it on kernel TCP for good, and needs the peer's help for bytes that are unread.
type Conn interface {
	net.Conn
	io.ReaderFrom
	io.WriterTo
	CloseRead() error
	CloseWrite() error
	SetNoDelay(noDelay bool) error
	SetKeepAlive(keepalive bool) error
	SetKeepAlivePeriod(d time.Duration) error
	SetKeepAliveConfig(config net.KeepAliveConfig) error
	SetLinger(sec int) error
	SetReadBuffer(bytes int) error
	SetWriteBuffer(bytes int) error
}

var (
	_ Conn = (*net.TCPConn)(nil)
	_ Conn = (*rsock.Conn)(nil)
)

// WriteBuffers writes the slices in order and returns the count of bytes
// accepted. On this package's connections they go as one write, which no other
// interleaves; other connections get what [net.Buffers] gives them. It does not
// change buffers.
func WriteBuffers(conn net.Conn, buffers [][]byte) (int64, error) {
	if lending, ok := conn.(*LendingConn); ok && lending != nil {
		conn = lending.NetConn()
	}
	if value := reflect.ValueOf(conn); conn == nil || value.Kind() == reflect.Pointer && value.IsNil() {
		return 0, syscall.EINVAL // as from a nil *net.TCPConn
	}
	if vectored, ok := conn.(interface {
		WriteBuffers(buffers [][]byte) (int64, error)
	}); ok {
		return vectored.WriteBuffers(buffers)
	}
	consumed := net.Buffers(slices.Clone(buffers))
	return consumed.WriteTo(conn)
}
