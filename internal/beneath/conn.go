package beneath

import (
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/engine/relay"
	"github.com/rsock-go/rnet/internal/negotiate"
)

// connection is what every connection of network tcp has that is no *net.TCPConn.
type connection interface {
	negotiate.TCPMethods
	WriteBuffers(buffers [][]byte) (int64, error)
}

// A Conn takes the calls of a *net.TCPConn that has a path, or may get one. Its
// loss closes the connection.
type Conn struct {
	stream connection
	raw    syscall.RawConn
}

func (c *Conn) Read(p []byte) (int, error) {
	n, err := negotiate.Read(c.stream, p)
	return n, bare(err)
}

func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.stream.Write(p)
	return n, bare(err)
}

// WriteBuffers is one write, which no other interleaves.
func (c *Conn) WriteBuffers(buffers [][]byte) (int64, error) {
	n, err := c.stream.WriteBuffers(buffers)
	return n, bare(err)
}

// Shutdown takes SHUT_RD or SHUT_WR.
func (c *Conn) Shutdown(how int) error {
	if how == syscall.SHUT_RD {
		return bare(c.stream.CloseRead())
	}
	return bare(c.stream.CloseWrite())
}

func (c *Conn) Close() error                       { return bare(c.stream.Close()) }
func (c *Conn) SetDeadline(t time.Time) error      { return bare(c.stream.SetDeadline(t)) }
func (c *Conn) SetReadDeadline(t time.Time) error  { return bare(c.stream.SetReadDeadline(t)) }
func (c *Conn) SetWriteDeadline(t time.Time) error { return bare(c.stream.SetWriteDeadline(t)) }
func (c *Conn) SetLinger(sec int) error            { return bare(c.stream.SetLinger(sec)) }
func (c *Conn) SetNoDelay(noDelay bool) error      { return bare(c.stream.SetNoDelay(noDelay)) }
func (c *Conn) SetReadBuffer(bytes int) error      { return bare(c.stream.SetReadBuffer(bytes)) }
func (c *Conn) SetWriteBuffer(bytes int) error     { return bare(c.stream.SetWriteBuffer(bytes)) }
func (c *Conn) SetKeepAlive(keepalive bool) error  { return bare(c.stream.SetKeepAlive(keepalive)) }

func (c *Conn) SetKeepAlivePeriod(d time.Duration) error { return bare(c.stream.SetKeepAlivePeriod(d)) }

func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return bare(c.stream.SetKeepAliveConfig(config))
}

func (c *Conn) Control(f func(fd uintptr)) error       { return bare(c.raw.Control(f)) }
func (c *Conn) RawRead(f func(fd uintptr) bool) error  { return bare(c.raw.Read(f)) }
func (c *Conn) RawWrite(f func(fd uintptr) bool) error { return bare(c.raw.Write(f)) }

func (c *Conn) File() (*os.File, error) {
	filer, ok := c.stream.(interface{ File() (*os.File, error) })
	if !ok {
		return nil, errBare
	}
	f, err := filer.File()
	return f, bare(err)
}

// buffers are c's own, or nil. c may be nil.
func (c *Conn) buffers() relay.Buffers {
	if c == nil {
		return nil
	}
	if _, path := negotiate.PartsOf(c.stream); path != nil {
		return relay.BuffersOf(path)
	}
	return relay.BuffersOf(c.stream)
}

// CopyFrom takes the place of splice and sendfile on front, whose calls c takes
// unless it is nil. As they do, it leaves in a file what front has not taken.
func (c *Conn) CopyFrom(front io.Writer, r io.Reader) (int64, error) {
	n, err := relay.ReadFrom(front, c.buffers(), r)
	runtime.KeepAlive(c)
	return n, bare(err)
}

// CopyTo takes the place of splice.
func (c *Conn) CopyTo(w io.Writer, front io.Reader) (int64, error) {
	defer runtime.KeepAlive(c)
	return relay.WriteTo(w, front, c.buffers())
}
