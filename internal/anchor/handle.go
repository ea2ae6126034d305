package anchor

import (
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/engine/relay"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/leaf/bubble"
	"github.com/rsock-go/rnet/internal/leaf/loan"
	"github.com/rsock-go/rnet/rsock"
)

// A Handle is a program's hold on a connection. Nothing else refers to it, so the
// collector can tell when the program has dropped it. Its methods are those of
// [rsock.Conn], and behave as a *net.TCPConn's do.
type Handle struct {
	relay.End
	conn    *Conn
	cleanup runtime.Cleanup
}

// HandOver returns the handle whose loss closes the connection.
func (c *Conn) HandOver() *Handle {
	h := &Handle{conn: c}
	h.End = relay.NewEnd(h, copyBuffers{c})
	if !bubble.Inside() { // a cleanup would run outside
		h.cleanup = runtime.AddCleanup(h, func(c *Conn) { go c.abandon() }, c)
	}
	return h
}

// ConnOf returns the connection that h holds.
func ConnOf(h *Handle) *Conn { return h.conn }

// result ends every call, and so keeps h from the collector until then.
func (h *Handle) result(op string, err error) error {
	runtime.KeepAlive(h)
	if err == nil || err == io.EOF || op == "read" && err == io.ErrUnexpectedEOF { //nolint:errorlint // only a bare EOF is an end of stream
		return err
	}
	names := &h.conn.names
	return &net.OpError{Op: op, Net: names.Network, Source: names.Local, Addr: names.Remote, Err: err}
}

func (h *Handle) Read(p []byte) (n int, err error) {
	c := h.conn
	c.readers.Lock()
	// The path is tried here, and not in a helper, to keep the spin's calls shallow.
	if err = stream.ErrDiverted; c.in.direct != nil && len(p) > 0 {
		n, err = c.in.direct.ReadTied(p)
		c.in.TookPath(n)
	}
	if err == stream.ErrDiverted { //nolint:errorlint // never wrapped
		n, err = c.readByRules(p)
	}
	c.readers.Unlock()
	return n, h.result("read", err)
}

func (h *Handle) Write(p []byte) (n int, err error) {
	c := h.conn
	if path := c.writers.free.Load(); path != nil {
		if sent, safe := path.WriteAtOnce(p, &c.writers.free); safe {
			return len(p), h.result("write", nil)
		} else if sent {
			return len(p), h.result("write", c.makeSafe(path, p))
		}
	}
	c.writers.Lock()
	if err = stream.ErrDiverted; c.direct != nil { // c.write, without its frame
		n, err = c.direct.WriteTied(p)
	}
	if err != nil {
		n, err = c.writeByRules(p, n, err)
	} else if c.direct.MayWriteAtOnce(n) {
		c.writers.free.Store(c.direct)
	}
	c.writers.Unlock()
	return n, h.result("write", err)
}

func (h *Handle) WriteBuffers(buffers [][]byte) (int64, error) {
	h.conn.writers.Lock()
	defer h.conn.writers.Unlock()
	n, err := relay.WriteBuffers(buffers, h.conn.write)
	return n, h.result("writev", err)
}

func (h *Handle) ReadFrom(r io.Reader) (int64, error) {
	n, err := relay.ReadFrom(h, copyBuffers{h.conn}, r)
	return n, h.result("readfrom", err)
}

func (h *Handle) WriteTo(w io.Writer) (int64, error) {
	n, err := relay.WriteTo(w, h, copyBuffers{h.conn})
	return n, h.result("writeto", err)
}

func (h *Handle) Close() error {
	err := h.conn.close()
	if h.conn.lent.Standing() == 0 && h.conn.in.lent.Standing() == 0 {
		h.cleanup.Stop()
	}
	return h.result("close", err)
}

func (h *Handle) CloseWrite() error    { return h.result("close", h.conn.closeWrite()) }
func (h *Handle) CloseRead() error     { return h.result("close", h.conn.closeRead()) }
func (h *Handle) LocalAddr() net.Addr  { return h.conn.names.Local }
func (h *Handle) RemoteAddr() net.Addr { return h.conn.names.Remote }

func (h *Handle) SetDeadline(t time.Time) error {
	return h.result("set", h.conn.setDeadline(t, true, true))
}

func (h *Handle) SetReadDeadline(t time.Time) error {
	return h.result("set", h.conn.setDeadline(t, true, false))
}

func (h *Handle) SetWriteDeadline(t time.Time) error {
	return h.result("set", h.conn.setDeadline(t, false, true))
}

func (h *Handle) SetLinger(sec int) error { return h.result("set", h.conn.setLinger(sec)) }

func (h *Handle) SetReadBuffer(bytes int) error {
	return h.result("set", h.conn.set(func(s Socket) error { return s.SetReadBuffer(bytes) }, func(o *options) { o.readBuffer = &bytes }))
}

func (h *Handle) SetWriteBuffer(bytes int) error {
	return h.result("set", h.conn.set(func(s Socket) error { return s.SetWriteBuffer(bytes) }, func(o *options) { o.writeBuffer = &bytes }))
}

func (h *Handle) SetNoDelay(noDelay bool) error {
	return h.result("set", h.conn.set(func(s Socket) error { return s.SetNoDelay(noDelay) }, func(o *options) { o.noDelay = &noDelay }))
}

func (h *Handle) SetKeepAlive(keepalive bool) error {
	return h.SetKeepAliveConfig(net.KeepAliveConfig{Enable: keepalive, Idle: -1, Interval: -1, Count: -1})
}

func (h *Handle) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return h.result("set", h.conn.set(func(s Socket) error { return s.SetKeepAliveConfig(config) }, func(o *options) { o.mergeKeepAlive(config) }))
}

func (h *Handle) SetKeepAlivePeriod(d time.Duration) error {
	return h.result("set", h.conn.set(func(s Socket) error { return s.SetKeepAlivePeriod(d) }, func(o *options) {
		if d >= 0 {
			o.keepAliveIdle = &d
		}
	}))
}

// File makes the connection plain TCP for good, and returns a copy of its descriptor.
func (h *Handle) File() (*os.File, error) {
	file, err := h.conn.file()
	return file, h.result("file", err)
}

// SyscallConn never fails. As on TCP, the calls of its result do once the connection is closed.
func (h *Handle) SyscallConn() (syscall.RawConn, error) { return rawConn{h, false}, nil }

// DivertedSyscallConn is SyscallConn for a program whose syscall.Read asks
// [ReadDiverted]. A wait in its Read counts as one in [Handle.Read].
func (h *Handle) DivertedSyscallConn() syscall.RawConn { return rawConn{h, true} }

type rawConn struct {
	h        *Handle
	diverted bool
}

func (r rawConn) Control(f func(fd uintptr)) error {
	defer runtime.KeepAlive(r.h)
	if err := r.h.conn.control(f); err != nil {
		return &net.OpError{Op: "raw-control", Net: r.h.conn.names.Network, Addr: r.h.conn.names.Local, Err: err}
	}
	return nil
}

func (r rawConn) Read(f func(fd uintptr) (done bool)) error {
	return r.h.result("raw-read", r.h.conn.rawRead(f, r.diverted))
}

func (r rawConn) Write(f func(fd uintptr) (done bool)) error {
	return r.h.result("raw-write", r.h.conn.rawWrite(f))
}

// sendLender and recvLender take a Handle's loans back.
type (
	sendLender Handle
	recvLender Handle
)

func (h *Handle) Borrow() (rsock.SendBuffer, error) {
	bytes, serial, err := h.conn.borrow(loan.Usual)
	return rsock.SendBuffer(loan.New(bytes, serial, (*sendLender)(h))), h.result("write", err)
}

func (h *Handle) BorrowAtLeast(n int) (rsock.SendBuffer, error) {
	if err := loan.CheckLeast(n); err != nil {
		return rsock.SendBuffer{}, h.result("write", err)
	}
	bytes, serial, err := h.conn.borrow(loan.AtLeast(n))
	return rsock.SendBuffer(loan.New(bytes, serial, (*sendLender)(h))), h.result("write", err)
}

func (h *Handle) Peek() (rsock.RecvBuffer, error) { return h.PeekAtLeast(1) }

func (h *Handle) PeekAtLeast(n int) (rsock.RecvBuffer, error) {
	if err := loan.CheckLeast(n); err != nil {
		return rsock.RecvBuffer{}, h.result("read", err)
	}
	bytes, serial, err := h.conn.peek(n)
	return rsock.RecvBuffer(loan.New(bytes, serial, (*recvLender)(h))), h.result("read", err)
}

func (l *sendLender) EndLoan(serial uint64, n int) (int, error) {
	n, err := l.conn.commit(serial, n)
	return n, (*Handle)(l).result("write", err)
}

func (l *recvLender) EndLoan(serial uint64, n int) (int, error) {
	return n, (*Handle)(l).result("read", l.conn.release(serial, n))
}
