package negotiate

import (
	"bytes"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"time"
)

const (
	// splitMarkerGrace is how long the first bytes of a marker wait for the rest
	// before they count as data. A proof is one small write, so only a proxy
	// splits it; a plain server's first byte matches one time in 256.
	splitMarkerGrace = time.Second
	splitMarkerPoll  = 2 * time.Millisecond
)

// A proofReader takes the proof off the front of a TCP stream, if the stream
// starts with one, and never takes anything else.
type proofReader struct {
	tcp    *net.TCPConn
	marker [markerSize]byte

	buf        [proofSize]byte
	taken      int // how much of buf has been read
	splitSince time.Time
	// settled says that all further bytes are the application's.
	settled bool
}

// settle waits until r is settled. After an error it can be called again.
func (r *proofReader) settle() error {
	for !r.settled && r.taken == 0 {
		front := r.buf[:markerSize]
		n, err := peek(r.tcp, front)
		switch {
		case err != nil:
			return err
		case n == 0 || !bytes.HasPrefix(r.marker[:], front[:n]):
			r.settled = true
		case n == markerSize:
			return r.take()
		case r.splitSince.IsZero():
			r.splitSince = time.Now()
		case time.Since(r.splitSince) > splitMarkerGrace:
			r.settled = true
		default:
			time.Sleep(splitMarkerPoll)
		}
	}
	return r.take()
}

func (r *proofReader) take() error {
	for !r.settled {
		n, err := r.tcp.Read(r.buf[r.taken:])
		r.taken += n
		r.settled = r.taken == proofSize || errors.Is(err, io.EOF)
		if err != nil && !r.settled {
			return err
		}
	}
	return nil
}

// tcpMethods are the methods of *net.TCPConn that neither read nor give out the
// descriptor, and those of net.Conn.
type tcpMethods interface {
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

// A lateProofConn is a TCP connection whose dialer asked for the proof and then
// gave up waiting. The proof may still come, and is dropped.
type lateProofConn struct {
	tcpMethods

	mu    sync.Mutex
	proof *proofReader
}

func (c *lateProofConn) dropProof() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.proof.settle(); err != nil {
		return &net.OpError{Op: "read", Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: bare(err)}
	}
	return nil
}

func (c *lateProofConn) Read(p []byte) (int, error) {
	if len(p) > 0 {
		if err := c.dropProof(); err != nil {
			return 0, err
		}
	}
	return c.proof.tcp.Read(p)
}

func (c *lateProofConn) WriteTo(w io.Writer) (int64, error) {
	if err := c.dropProof(); err != nil {
		return 0, err
	}
	return c.proof.tcp.WriteTo(w)
}

func (c *lateProofConn) WriteBuffers(buffers [][]byte) (int64, error) {
	consumed := net.Buffers(slices.Clone(buffers))
	return consumed.WriteTo(c.proof.tcp)
}

// Close keeps the proof from resetting the connection, which would cost the
// bytes that the peer has yet to acknowledge.
func (c *lateProofConn) Close() error {
	settled := false
	if c.mu.TryLock() { // a Read that holds the lock still waits for the proof
		settled = c.proof.settled
		c.mu.Unlock()
	}
	if !settled {
		outlastProof(c.proof.tcp, c.proof.marker)
	}
	return c.proof.tcp.Close()
}
