package rnetgrpc

import (
	"net"
	"sync"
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
		return &readyConn{Conn: conn, lender: conn, userTimeout: userTimeout}
	case rnet.Conn:
		setUserTimeout(conn, userTimeout)
	}
	return conn
}

// A readyConn waits for bytes without a buffer.
//
// It has no SyscallConn. gRPC would use that at once, only to list the socket's
// options, and a dial to a shared port must then give up a path that is on its way.
// For the same reason the timeout is set only once the peer has been heard.
type readyConn struct {
	rnet.Conn
	lender      pathConn
	userTimeout time.Duration
	heard       sync.Once
}

// NetConn lets rnet.TransportOf and its like see through.
func (c *readyConn) NetConn() net.Conn { return c.Conn }

func (c *readyConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.heard.Do(c.setUserTimeout)
	}
	return n, err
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
	c.heard.Do(c.setUserTimeout)
	return buffer, n, nil
}

func (c *readyConn) setUserTimeout() { setUserTimeout(c.Conn, c.userTimeout) }
