package rsock

import (
	"context"
	"io"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/rsock/credits"
)

// A Conn is a byte stream over one queue pair. It behaves as a *net.TCPConn
// does, and docs/differences.md lists the exceptions. Its errors, other than
// io.EOF, are *net.OpError.
type Conn struct {
	*stream
}

// A stream is a connection's state. The engine refers to it and never to its
// Conn, so that the collector can tell when the program has dropped that.
type stream struct {
	// Fixed once the connection is set up.
	device    *device
	poller    *poller
	endpoint  ibv.Endpoint
	reserved  reservation
	serial    uint32
	qpNum     uint32
	port      int
	peerHost  netip.Addr
	tag       []byte
	spinLimit spinLimit
	started   time.Time

	names atomic.Pointer[names]

	// readers and writers make concurrent calls take turns.
	readers, writers sync.Mutex
	// handoff is held while waiting for mu, by a long Write between its segments
	// and by the dispatch, so that the first cannot keep the second waiting.
	handoff sync.Mutex
	// querying keeps the QP from closing while Stats asks the device about it.
	querying sync.Mutex

	mu    sync.Mutex
	phase phase
	// handle is set once the program has the connection.
	handle  weak.Pointer[Conn]
	cleanup runtime.Cleanup
	// qp is nil before it is made and after it is closed.
	qp ibv.QP
	// cause is why the connection ended, from phaseEnding on.
	cause error
	// reported says that a call has returned it.
	reported bool
	// cancelSetup is set while a goroutine is setting the connection up. The
	// teardown waits for it.
	cancelSetup context.CancelFunc
	// listener is set until the connection is open, on the accepting end.
	listener *listener
	closed   bool
	// depending says that the poller counts this connection as a dependent.
	depending bool

	credits credits.Counter
	sender
	receiver
	closing
	patience
	keepAlive keepAlive

	reader, writer, closer      waiter
	readDeadline, writeDeadline deadline
	counts                      Counters
}

var (
	_ net.Conn      = (*Conn)(nil)
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
)

// A phase only moves forward.
type phase uint8

const (
	// phaseConnecting lasts until the peer's terms are known.
	phaseConnecting phase = iota
	// phaseAccepting waits for the dialer's opening message.
	phaseAccepting
	phaseOpen
	// phaseEnding posts nothing more, and takes in what has already arrived.
	phaseEnding
	// phaseEnded has all the bytes that it will ever have.
	phaseEnded
)

type names struct {
	network       string
	local, remote *net.TCPAddr
}

// LocalAddr returns a *net.TCPAddr, which callers must not change.
func (c *Conn) LocalAddr() net.Addr { return c.names.Load().local }

// RemoteAddr returns a *net.TCPAddr, which callers must not change.
func (c *Conn) RemoteAddr() net.Addr { return c.names.Load().remote }

// Network is the [StackConfig.Network] of the connection's stack.
func (c *Conn) Network() string { return c.device.network() }

// Tag is the dialer's [DialConfig.Tag], which callers must not change.
func (c *Conn) Tag() []byte { return c.tag }

// Rename sets the network and addresses that the connection goes by, for one
// that stands in for another.
func (c *Conn) Rename(network string, local, remote *net.TCPAddr) {
	c.names.Store(&names{network, local, remote})
}

func (c *stream) opError(op string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // only a bare EOF is an end of stream
		return err
	}
	n := c.names.Load()
	return &net.OpError{Op: op, Net: n.network, Source: n.local, Addr: n.remote, Err: err}
}

// set applies a setting unless the connection has been closed.
func (c *Conn) set(apply func()) error {
	defer runtime.KeepAlive(c)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	apply()
	return nil
}

// SetDeadline sets the read and the write deadline.
func (c *Conn) SetDeadline(t time.Time) error {
	return c.set(func() {
		c.setDeadline(&c.readDeadline, &c.reader, t)
		c.setDeadline(&c.writeDeadline, &c.writer, t)
	})
}

// SetReadDeadline sets the deadline for reads, those already blocked too.
func (c *Conn) SetReadDeadline(t time.Time) error {
	return c.set(func() { c.setDeadline(&c.readDeadline, &c.reader, t) })
}

// SetWriteDeadline sets the deadline for writes, those already blocked too.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	return c.set(func() { c.setDeadline(&c.writeDeadline, &c.writer, t) })
}

func (c *stream) setDeadline(d *deadline, w *waiter, t time.Time) {
	if d.set(t, c); d.expired {
		c.wake(w)
	}
}

func (c *stream) checkDeadlines() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.readDeadline.check() {
		c.wake(&c.reader)
	}
	if c.writeDeadline.check() {
		c.wake(&c.writer)
	}
	if c.phaseDeadline.check() {
		c.phaseTimedOut()
	}
}

// setDepending says whether the connection needs completions seen promptly
// though no goroutine waits for them. After true, call rest once c.mu is free.
func (c *stream) setDepending(depending bool) {
	switch {
	case depending == c.depending:
	case depending:
		c.poller.depend()
	default:
		c.poller.dependents.Add(-1)
	}
	c.depending = depending
}
