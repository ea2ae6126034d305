package anchor

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/internal/anchor/rules"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// A Config is what a connection is made from.
type Config struct {
	Socket Socket
	Group  *Group
	// Network is the name that was dialed, and Transport that of every path.
	Network, Transport string
	// Local says that both carriers stay within one host.
	Local bool
	// Why is the reason that it has no path yet.
	Why error
	// Keeper may be nil.
	Keeper Keeper
	// Preface may be nil.
	Preface Preface
}

// A Preface may come before the stream. The Socket's own methods drop it, but its descriptor shows it.
type Preface interface {
	// Due reports whether it may still come. It does not block.
	Due() bool
	// RuleOut precedes giving the descriptor to the program. It may wait for the peer.
	RuleOut() error
}

// A Keeper finds a connection its paths. Its methods are called with the
// connection's lock held, so they must not block or call the connection.
type Keeper interface {
	// PathEnded says that the newest path has. It failed, unless it was given up.
	PathEnded(failed bool)
	// PathWanted comes with traffic while no path works.
	PathWanted()
	Closed()
}

// A Conn is a connection, as its keeper and its group know it. A program has a [Handle].
type Conn struct {
	group   *Group
	keeper  Keeper
	preface Preface
	names   stream.Names
	started time.Time
	// transport is that of its paths, and local says that they stay within the host.
	transport string
	local     bool

	// readers guards in, and makes concurrent calls take turns.
	readers sync.Mutex
	in      incoming
	// writers guards direct and lent, and makes concurrent calls take turns.
	writers writersLock
	// direct is the path that last took a Write. It diverts those that it may not take.
	direct *stream.Stream
	lent   sendLoan

	// onPath is what Transport reports, and reviewing says that a review is on its way.
	onPath, reviewing atomic.Bool
	// readable, writable and settled each wake one call, now or when it next waits.
	readable, writable, settled signal

	// mu guards the rest. No call waits while it holds it.
	mu     sync.Mutex
	socket Socket
	anchor anchorState
	out    outgoing
	// path is the newest, until it ends. paths are those that the reader has not
	// dropped, oldest first.
	path    *stream.Stream
	paths   []*stream.Stream
	health  health
	options options
	closing closing
	counts  counts
	// exposure, notes and handover serve a program that takes the descriptor.
	exposure exposure
	notes    notes
	handover handover
	// These are nil unless a RawConn's calls have needed them, and during such a call.
	readStandIn, writeStandIn *standIn
	timer                     *time.Timer
	// tickLength is that of the tick under way, or zero.
	tickLength time.Duration
}

// anchorState is what is known of the socket.
type anchorState struct {
	// readable says that Read may have something, and hungUp that it will end.
	readable, hungUp bool
	// finished says that Read has reached the peer's FIN.
	finished bool
	// failed says that it delivers nothing more, and drained that Read has all that arrived before.
	failed, drained bool
	// err is the first error. Linux reports it once, and then EOF.
	err error
	// fatal ends the connection, whatever the carriers still hold.
	fatal  error
	closed bool
}

// New returns a connection that has no path. After an error the socket is still the caller's.
func New(cfg Config) (*Conn, error) {
	c := &Conn{
		group: cfg.Group, keeper: cfg.Keeper, preface: cfg.Preface, started: time.Now(), transport: cfg.Transport, local: cfg.Local,
		readable: make(signal, 1), writable: make(signal, 1), settled: make(signal, 1),
		socket: cfg.Socket, out: outgoing{Sender: rules.NewSender(!cfg.Local)}, health: health{why: cfg.Why},
	}
	c.names.Network = cfg.Network
	c.names.Local, _ = cfg.Socket.LocalAddr().(*net.TCPAddr)
	c.names.Remote, _ = cfg.Socket.RemoteAddr().(*net.TCPAddr)
	c.anchor.readable = true
	if err := cfg.Socket.Watch(c.onEvents); err != nil {
		return nil, err
	}
	c.group.add(c)
	return c, nil
}

// onEvents hears the watcher.
func (c *Conn) onEvents(events Events) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.anchor.closed {
		return
	}
	c.anchor.hungUp = c.anchor.hungUp || events.HungUp
	if events.Failed {
		c.failAnchor(nil)
	}
	if events.Readable {
		c.anchor.readable = true
		c.wakeReader()
		c.dropHeaderSoon()
	}
	c.advance()
}

// failAnchor records the socket's failure, and its error if a call has taken that.
func (c *Conn) failAnchor(err error) {
	a := &c.anchor
	if a.err == nil {
		a.err = err
	}
	if !a.failed {
		a.failed, a.hungUp, a.readable = true, true, true
		c.out.FailAnchor()
		c.writable.send()
		c.settled.send()
		if c.wakeReader(); c.path != nil {
			c.path.DeclareSole() // it asks, since a path whose peer has gone must end too
			c.health.asking = true
		}
	}
}

// fail ends the connection on both carriers. What is whole can still be read.
func (c *Conn) fail(err error) {
	if c.anchor.fatal = cmp.Or(c.anchor.fatal, err); c.path != nil {
		c.path.Drop()
	}
	c.failAnchor(nil)
	if !c.anchor.closed {
		c.anchor.closed = true
		c.readyReset()
		go c.socket.Close() //nolint:errcheck // the reset is all that matters
	}
}

// readyReset precedes the socket's Close, which is not its last if the program has a copy.
func (c *Conn) readyReset() {
	if c.socket.Guard(true); c.exposure.known {
		c.socket.Abort()
	}
}

// brokenError is the error of a call on a connection that has no carrier left.
func (c *Conn) brokenError(call string) error {
	a := &c.anchor
	if a.fatal != nil {
		return a.fatal
	}
	if a.err == nil && !a.closed {
		a.err = c.socket.TakeError()
	}
	errno := syscall.ECONNRESET
	if errors.As(a.err, &errno) && errno.Timeout() {
		return fmt.Errorf("%w", syscallError(call, errno)) // hides Timeout, after which callers try again
	}
	return syscallError(call, errno)
}

func (c *Conn) wakeReader() {
	if c.readable.send(); len(c.paths) > 0 {
		c.paths[0].Interrupt()
	}
}

// A signal wakes one goroutine, now or when it next waits.
type signal chan struct{}

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// wait releases c.mu until s is sent, or the deadline passes.
func (c *Conn) wait(s signal, deadline time.Time) {
	c.mu.Unlock()
	defer c.mu.Lock()
	if deadline.IsZero() {
		<-s
		return
	}
	timer := time.NewTimer(time.Until(deadline))
	defer timer.Stop()
	select {
	case <-s:
	case <-timer.C:
	}
}

func expired(deadline time.Time) bool { return !deadline.IsZero() && time.Until(deadline) <= 0 }

func syscallError(call string, errno syscall.Errno) error { return os.NewSyscallError(call, errno) }
