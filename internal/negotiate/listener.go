package negotiate

import (
	"cmp"
	"context"
	"net"
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/engine/acceptqueue"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/leaf/routes"
	"github.com/rsock-go/rnet/rsock"
)

// A listener serves network tcp: one port on every transport that it could bind.
// Its members and their doors outlive its Close.
type listener struct {
	host     *Host
	network  network
	cfg      ListenConfig
	backlog  int
	keepsTCP bool // whether a connection may stay on TCP
	streams  map[Transport]*stack.Listener
	// routes is in the namespace of tcp, which a worker's thread may not be.
	// It is opened before the first stream listener.
	routes *routes.Table

	// started is closed once the rest of this group is set, or never will be.
	started chan struct{}
	tcp     *net.TCPListener
	netns   uint64
	queue   *acceptqueue.Queue[net.Conn]
	// unannounced is why a connection that came with no offer is on TCP.
	unannounced *Fallback
	// lateUntil is, for a transport that was bound before TCP, how long late offers are taken.
	lateUntil [transportCount]time.Time

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup

	// mu also keeps connections in the order of their dials, on their way to the queue.
	mu sync.Mutex
	offers
	members map[[idSize]byte]*member
	doors   [transportCount]*door
}

func newListener(h *Host, nw network, cfg ListenConfig, keepsTCP bool) *listener {
	cfg.Net = net.ListenConfig{} // its Control may refer to the handle
	l := &listener{
		host: h, network: nw, cfg: cfg, backlog: cmp.Or(cfg.Backlog, rsock.DefaultBacklog), keepsTCP: keepsTCP,
		streams: map[Transport]*stack.Listener{}, started: make(chan struct{}), members: map[[idSize]byte]*member{},
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.offers = newOffers(l.ctx)
	return l
}

func (l *listener) start(tcp *net.TCPListener) timedListener {
	l.cfg.Bind = nil // it may refer to the handle
	l.tcp, l.queue = tcp, acceptqueue.New[net.Conn](l.network.name, tcp.Addr())
	if raw, err := tcp.SyscallConn(); err == nil {
		l.netns = namespaceOf(raw)
	}
	l.workers.Go(l.acceptTCP)
	for transport, ln := range l.streams {
		l.workers.Go(func() { l.acceptOffers(transport, ln) })
	}
	close(l.started)
	return &listenerHandle{l.queue.HandOver(l), l}
}

// discard ends a listener that has not started.
func (l *listener) discard() {
	l.cancel()
	close(l.started)
	for _, ln := range l.streams {
		_ = ln.Close()
	}
	l.routes.Close()
}

// acceptTCP leaves connections in the kernel's queue, where they cost no
// descriptor, until Accept or an offer waits for one.
func (l *listener) acceptTCP() {
	for l.queue.AwaitDemand(l.expectsTCP) {
		tcp, err := l.tcp.AcceptTCP()
		if err != nil {
			l.queue.Fail(err)
			continue
		}
		source := addrPortOf(tcp.RemoteAddr())
		if !l.cfg.admits(source) {
			reset(tcp)
			continue
		}
		l.cfg.tune(tcp)
		ttl := l.host.arrivalTTL(tcp, source.Addr().Is4())
		l.mu.Lock()
		l.takeTCP(tcp, source, ttl)
		l.mu.Unlock()
	}
}

func (l *listener) expectsTCP() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.lines.of) > 0 && l.queue.Len()+l.lines.held+len(l.parked) < l.backlog
}

// stayOnTCP queues a connection that stays on TCP, if that is allowed.
func (l *listener) stayOnTCP(tcp *net.TCPConn, why *Fallback) {
	if !l.keepsTCP || l.ctx.Err() != nil {
		reset(tcp)
		return
	}
	l.host.recordFallback(tcp, why, logging.Later)
	l.enqueue(tcp)
}

func (l *listener) enqueue(conn resettableConn) {
	if !l.queue.Push(conn) {
		reset(conn)
	}
}

// Close frees the ports and resets the connections that Accept has not returned.
func (l *listener) Close() error {
	l.mu.Lock() // whoever found the queue open has started its worker
	unaccepted, err := l.queue.Close()
	l.mu.Unlock()
	if err != nil {
		return err
	}

	l.cancel()
	// TCP goes last, so that whoever binds the port next finds all of it free.
	for _, ln := range l.streams {
		_ = ln.Close()
	}
	err = l.tcp.Close()
	l.workers.Wait()
	l.routes.Close()
	l.mu.Lock()
	l.releaseAll()
	l.mu.Unlock()
	for _, conn := range unaccepted {
		reset(conn.(resettableConn))
	}
	l.closeUnusedDoors()
	return err
}
