package rsock

import (
	"io"
	"net"
	"runtime"
	"time"

	"github.com/rsock-go/rnet/internal/engine/relay"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// A Conn is a byte stream over one queue pair. It behaves as a *net.TCPConn
// does, and docs/differences.md lists the exceptions. Its errors, other than
// io.EOF and io.ErrUnexpectedEOF, are *net.OpError.
type Conn stream.Handle

var (
	_ net.Conn      = (*Conn)(nil)
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
)

func (c *Conn) engine() *stream.Stream { return (*stream.Handle)(c).Stream() }

// result ends every call on the engine, and so keeps c from the collector until then.
func (c *Conn) result(op string, err error) error {
	runtime.KeepAlive(c)
	if err == nil {
		return nil
	}
	return c.opError(op, err)
}

func (c *Conn) opError(op string, err error) error {
	if err == io.EOF || op == "read" && err == io.ErrUnexpectedEOF { //nolint:errorlint // only a bare EOF is an end of stream
		return err
	}
	names := c.engine().Names()
	return &net.OpError{Op: op, Net: names.Network, Source: names.Local, Addr: names.Remote, Err: err}
}

// Read returns the bytes that have arrived, waiting only if there are none. It
// gives io.EOF only after every byte that the peer wrote before closing.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.engine().Read(p)
	return n, c.result("read", err)
}

// Write sends p. It accepts only bytes that the peer has room for, so those it
// counts need nothing more from the peer's application to arrive.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.engine().Write(p)
	return n, c.result("write", err)
}

// WriteBuffers writes the slices as one Write of them all would. Small ones
// share a message.
func (c *Conn) WriteBuffers(buffers [][]byte) (int64, error) {
	n, err := c.engine().WriteBuffers(buffers)
	return n, c.result("writev", err)
}

// ReadFrom writes what r gives until its EOF. A regular file or a socket is read
// straight into the buffers that are sent. While r waits for bytes, none are held
// back and no registered buffer is held. After an error a file, or any reader
// that can seek, stands at the first byte that was not written.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	n, err := relay.ReadFrom(c, relay.BuffersOf(c), r)
	return n, c.result("readfrom", err)
}

// WriteTo writes the stream to w until its EOF. A regular file or a socket is
// written straight from the buffers that were received. While w waits for room,
// no registered buffer is held for it. What w does not take is read again next.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	n, err := relay.WriteTo(w, c, relay.BuffersOf(c))
	return n, c.result("writeto", err)
}

// Close frees blocked calls at once, then waits until the bytes that Write
// accepted have reached the peer, which takes about a round trip. If nothing
// moves for a second it returns, with an error if bytes are unconfirmed, and
// goes on trying in the background. It also reports a failure that left bytes
// unconfirmed, unless another call has, or it is known to be a reset by the peer.
//
// As on TCP, closing with bytes unread resets the peer, and a connection that
// the program drops is closed by the garbage collector.
func (c *Conn) Close() error { return c.result("close", c.engine().Close()) }

// CloseWrite ends the outgoing stream after the bytes already written.
func (c *Conn) CloseWrite() error { return c.result("close", c.engine().CloseWrite()) }

// CloseRead makes Read return io.EOF where it would have waited. As on Linux,
// the peer is not told, and what it sends can still be read.
func (c *Conn) CloseRead() error { return c.result("close", c.engine().CloseRead()) }

// LocalAddr returns a *net.TCPAddr, which callers must not change.
func (c *Conn) LocalAddr() net.Addr { return c.engine().Names().Local }

// RemoteAddr returns a *net.TCPAddr, which callers must not change.
func (c *Conn) RemoteAddr() net.Addr { return c.engine().Names().Remote }

// Network is the [StackConfig.Network] of the connection's stack.
func (c *Conn) Network() string { return c.engine().Transport() }

// SetDeadline sets the read and the write deadline.
func (c *Conn) SetDeadline(t time.Time) error { return c.result("set", c.engine().SetDeadline(t)) }

// SetReadDeadline sets the deadline for reads, those already blocked too.
func (c *Conn) SetReadDeadline(t time.Time) error {
	return c.result("set", c.engine().SetReadDeadline(t))
}

// SetWriteDeadline sets the deadline for writes, those already blocked too.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	return c.result("set", c.engine().SetWriteDeadline(t))
}

// SetReadBuffer fixes the receive window, the most that the peer may send ahead
// of Read, at from 4 KiB to 1 GiB. Room already promised is not taken back.
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.result("set", c.engine().SetReadBuffer(bytes))
}

// SetWriteBuffer bounds the registered memory that the connection's sends may
// hold at a time. It always gets one segment.
func (c *Conn) SetWriteBuffer(bytes int) error {
	return c.result("set", c.engine().SetWriteBuffer(bytes))
}

// SetNoDelay(false) holds back small writes while any earlier one is in flight,
// as Nagle's algorithm does. By default they wait only behind the few sends
// that ask for a completion. No write ever waits on a timer.
func (c *Conn) SetNoDelay(noDelay bool) error { return c.result("set", c.engine().SetNoDelay(noDelay)) }

// SetLinger sets how Close treats bytes not yet delivered. Negative is the
// default. Zero drops them and resets the peer. A positive number is how many
// seconds in all Close waits for them.
func (c *Conn) SetLinger(sec int) error { return c.result("set", c.engine().SetLinger(sec)) }

// SetKeepAlive turns the probing of a quiet peer on or off.
func (c *Conn) SetKeepAlive(keepalive bool) error {
	return c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: keepalive, Idle: -1, Interval: -1})
}

// SetKeepAlivePeriod sets how long the peer may be quiet before it is probed.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	return c.result("set", c.engine().SetKeepAlivePeriod(d))
}

// SetKeepAliveConfig is as on a *net.TCPConn. Count is ignored: the device
// repeats a probe itself, and one that stays unanswered ends the queue pair.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return c.result("set", c.engine().SetKeepAliveConfig(config))
}
