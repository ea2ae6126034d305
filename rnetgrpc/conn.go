package rnetgrpc

import (
	"errors"
	"net"
	"syscall"
	"time"

	"google.golang.org/grpc/mem"

	"github.com/rsock-go/rnet"
)

// A pathConn is a connection that has a path, or may get one.
type pathConn interface {
	rnet.Conn
	Peek() (rnet.RecvBuffer, error)
}

// adapt gives conn what gRPC gives only to a *net.TCPConn.
func adapt(conn net.Conn, userTimeout time.Duration) net.Conn {
	switch conn := conn.(type) {
	case *net.TCPConn:
	case pathConn:
		setUserTimeout(conn, userTimeout)
		return &readyConn{conn, conn}
	case rnet.Conn:
		setUserTimeout(conn, userTimeout)
	}
	return conn
}

// A readyConn waits for bytes without a buffer.
type readyConn struct {
	rnet.Conn
	lender pathConn
}

// NetConn lets rnet.TransportOf and its like see through.
func (c *readyConn) NetConn() net.Conn { return c.Conn }

// SyscallConn fails on a bare path, which has no socket.
func (c *readyConn) SyscallConn() (syscall.RawConn, error) {
	if socket, ok := c.Conn.(syscall.Conn); ok {
		return socket.SyscallConn()
	}
	return nil, errors.ErrUnsupported
}

// ReadOnReady is gRPC's readyreader.Reader: it takes a buffer of size bytes from
// pool only once there is something to put in it.
func (c *readyConn) ReadOnReady(size int, pool mem.BufferPool) (*[]byte, int, error) {
	arrived, err := c.lender.Peek()
	if err != nil {
		return nil, 0, err
	}
	buffer := pool.Get(size)
	n := copy(*buffer, arrived.Bytes)
	if err := arrived.Release(n); err != nil {
		pool.Put(buffer)
		return nil, 0, err
	}
	return buffer, n, nil
}
