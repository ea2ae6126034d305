package negotiate

import (
	"cmp"
	"context"
	"net"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/bubble"
	"github.com/rsock-go/rnet/internal/leaf/turnstile"
	"github.com/rsock-go/rnet/rsock"
)

// A listener serves network tcp: one port on every transport that it could bind.
type listener struct {
	host     *Host
	network  network
	cfg      ListenConfig
	backlog  int
	keepsTCP bool // whether a connection may stay on TCP
	tcp      *net.TCPListener
	streams  map[Kind]*rsock.Listener
	// routes is in the namespace of tcp, which a worker's thread may not be.
	routes *routeTable
	// unannounced is why a connection that nobody announced is on TCP.
	unannounced *Fallback

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup

	accepts *turnstile.Turnstile

	mu sync.Mutex
	// wanted wakes acceptTCP.
	wanted    sync.Cond
	closed    bool
	ready     []queuedConn
	acceptErr error // the kernel's, for the next Accept
	waiting   int   // calls of Accept
	// board holds the announcements whose TCP connection has not come, and
	// arriving those whose stream has not. negotiating counts all that are open.
	board       map[flow]*notice
	arriving    map[arrival]*notice
	negotiating int
}

// A listenerHandle is what the program holds. The workers refer only to the
// listener, so that the collector can close one that the program has dropped.
type listenerHandle struct {
	*listener
	cleanup runtime.Cleanup
}

func (h *listenerHandle) Accept() (net.Conn, error) {
	defer runtime.KeepAlive(h)
	return h.listener.Accept()
}

func (h *listenerHandle) SetDeadline(t time.Time) error {
	defer runtime.KeepAlive(h)
	return h.listener.SetDeadline(t)
}

func (h *listenerHandle) Close() error {
	defer runtime.KeepAlive(h)
	h.cleanup.Stop()
	return h.listener.Close()
}

type queuedConn interface {
	net.Conn
	lingerer
}

func newListener(h *Host, nw network, tcp *net.TCPListener, cfg ListenConfig, keepsTCP bool) *listener {
	cfg.Net = net.ListenConfig{} // its Control may refer to the handle
	cfg.Stream.PreambleSent, cfg.Stream.PreambleReceived = listenerPreamble, dialerPreamble
	l := &listener{
		host:        h,
		network:     nw,
		cfg:         cfg,
		backlog:     cmp.Or(cfg.Backlog, rsock.DefaultBacklog),
		keepsTCP:    keepsTCP,
		tcp:         tcp,
		streams:     map[Kind]*rsock.Listener{},
		unannounced: new(Fallback),
		board:       map[flow]*notice{},
		arriving:    map[arrival]*notice{},
		routes:      openRouteTable(),
		accepts:     turnstile.New(),
	}
	l.wanted.L = &l.mu
	l.ctx, l.cancel = context.WithCancel(context.Background())
	return l
}

func (l *listener) start() *listenerHandle {
	l.workers.Go(l.acceptTCP)
	for kind, ln := range l.streams {
		l.workers.Go(func() { l.acceptStreams(kind, ln) })
	}
	h := &listenerHandle{listener: l}
	if !bubble.Inside() { // a cleanup runs outside the bubble
		h.cleanup = runtime.AddCleanup(h, func(l *listener) { go func() { _ = l.Close() }() }, l)
	}
	return h
}

func (l *listener) acceptTCP() {
	for l.awaitDemand() {
		tcp, err := l.tcp.AcceptTCP()
		switch {
		case err != nil:
			l.mu.Lock()
			l.acceptErr = err
			l.accepts.Wake()
			l.mu.Unlock()
		case l.match(tcp):
		case l.cfg.admits(addrPortOf(tcp.RemoteAddr())):
			l.keep(tcp, l.unannounced)
		default:
			reset(tcp)
		}
	}
}

// awaitDemand leaves connections in the kernel's queue, where they cost no
// descriptor, until Accept or an announcement waits for one.
func (l *listener) awaitDemand() (open bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.closed {
		announced := len(l.board) > 0 && len(l.ready) < l.backlog
		if l.acceptErr == nil && (l.waiting > len(l.ready) || announced) {
			return true
		}
		l.wanted.Wait()
	}
	return false
}

// keep queues a connection that stays on TCP, if that is allowed.
func (l *listener) keep(tcp *net.TCPConn, why *Fallback) {
	if !l.keepsTCP || l.ctx.Err() != nil {
		reset(tcp)
		return
	}
	l.host.recordFallback(tcp, why)
	l.enqueue(tcp)
}

// enqueue is for workers, whom Close waits for before it empties the queue.
func (l *listener) enqueue(conn queuedConn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ready = append(l.ready, conn)
	l.accepts.Wake()
}

func (l *listener) Accept() (conn net.Conn, err error) {
	l.mu.Lock()
	l.waiting++
	l.mu.Unlock()
	l.accepts.Await(func(expired bool) bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		defer l.wanted.Signal()
		switch {
		case l.closed:
			err = l.opError("accept", net.ErrClosed)
		case expired:
			err = l.opError("accept", os.ErrDeadlineExceeded)
		case len(l.ready) > 0:
			conn = l.ready[0]
			l.ready[0], l.ready = nil, l.ready[1:]
		case l.acceptErr != nil:
			err, l.acceptErr = l.acceptErr, nil
		default:
			return false
		}
		l.waiting--
		return true
	})
	return conn, err
}

func (l *listener) SetDeadline(t time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return l.opError("set", net.ErrClosed)
	}
	l.accepts.SetDeadline(t)
	return nil
}

func (l *listener) Addr() net.Addr { return l.tcp.Addr() }

// Close frees the ports and resets the connections that Accept has not returned.
func (l *listener) Close() error {
	l.mu.Lock()
	wasClosed := l.closed
	l.closed = true
	l.accepts.Wake()
	l.wanted.Signal()
	l.mu.Unlock()
	if wasClosed {
		return l.opError("close", net.ErrClosed)
	}

	l.cancel()
	// TCP goes last, so that whoever binds the port next finds all of it free.
	for _, ln := range l.streams {
		_ = ln.Close()
	}
	err := l.tcp.Close()
	l.workers.Wait()
	l.routes.close()
	for _, conn := range l.ready {
		reset(conn)
	}
	l.ready = nil
	return err
}

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.network.name, Addr: l.Addr(), Err: err}
}
