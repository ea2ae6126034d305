package negotiate

import (
	"bytes"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// splitMagicGrace is how long the first bytes of the magic wait for the rest
	// before they count as data. A greeting is one small write, so only a proxy
	// splits it; a plain server's first byte matches one time in 256.
	splitMagicGrace = time.Second
	splitMagicPoll  = 2 * time.Millisecond
)

// A greetingReader takes the greeting off the front of a TCP stream, if the stream
// starts with one, and never takes anything else.
type greetingReader struct {
	tcp *net.TCPConn

	buf        [greetingSize]byte
	taken      int // how much of buf has been read
	splitSince time.Time
	// settled says that all further bytes are the application's.
	settled bool
}

// settle waits until r is settled. After an error it can be called again.
func (r *greetingReader) settle() error {
	for !r.settled && r.taken == 0 {
		front := r.buf[:len(greetingMagic)]
		n, err := peek(r.tcp, front)
		switch {
		case err != nil:
			return err
		case n == 0 || !bytes.HasPrefix([]byte(greetingMagic), front[:n]):
			r.settled = true
		case n == len(greetingMagic):
			return r.take()
		case r.splitSince.IsZero():
			r.splitSince = time.Now()
		case time.Since(r.splitSince) > splitMagicGrace:
			r.settled = true
		default:
			time.Sleep(splitMagicPoll)
		}
	}
	return r.take()
}

func (r *greetingReader) take() error {
	for !r.settled {
		n, err := r.tcp.Read(r.buf[r.taken:])
		r.taken += n
		r.settled = r.taken == greetingSize || errors.Is(err, io.EOF)
		if err != nil && !r.settled {
			return err
		}
	}
	return nil
}

// TCPMethods are the methods of *net.TCPConn that neither read nor give out the
// descriptor, and those of net.Conn.
type TCPMethods interface {
	net.Conn
	io.ReaderFrom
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

// A lateGreetingConn is a TCP connection whose dialer has marked it and then
// given up waiting. The greeting may still come, and is dropped.
type lateGreetingConn struct {
	TCPMethods
	fileWait time.Duration
	// settled follows the reader's, for calls that must not wait behind a Read.
	settled atomic.Bool

	mu       sync.Mutex
	greeting *greetingReader
}

func (c *lateGreetingConn) dropGreeting() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.greeting.settle(); err != nil {
		return &net.OpError{Op: "read", Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: bare(err)}
	}
	c.settled.Store(true)
	return nil
}

func (c *lateGreetingConn) Read(p []byte) (int, error) {
	if len(p) > 0 {
		if err := c.dropGreeting(); err != nil {
			return 0, err
		}
	}
	return c.greeting.tcp.Read(p)
}

func (c *lateGreetingConn) WriteTo(w io.Writer) (int64, error) {
	if err := c.dropGreeting(); err != nil {
		return 0, err
	}
	return c.greeting.tcp.WriteTo(w)
}

func (c *lateGreetingConn) WriteBuffers(buffers [][]byte) (int64, error) {
	consumed := net.Buffers(slices.Clone(buffers))
	return consumed.WriteTo(c.greeting.tcp)
}

// Close keeps the greeting from resetting the connection, which would cost the
// bytes that the peer has yet to acknowledge.
func (c *lateGreetingConn) Close() error {
	if !c.settled.Load() {
		outlastGreeting(c.greeting.tcp)
	}
	return c.greeting.tcp.Close()
}
