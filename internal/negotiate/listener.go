package negotiate

import (
	"cmp"
	"context"
	"net"
	"sync"

	"github.com/rsock-go/rnet/internal/engine/acceptqueue"
	"github.com/rsock-go/rnet/internal/leaf/routes"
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
	streams  map[Transport]*rsock.Listener
	// routes is in the namespace of tcp, which a worker's thread may not be.
	// It is opened before the first stream listener.
	routes *routes.Table
	// unannounced is why a connection that came with no offer is on TCP.
	unannounced *Fallback

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup

	queue *acceptqueue.Queue[net.Conn]

	mu sync.Mutex
	// An open negotiation is in these until its TCP connection and its stream
	// have come. negotiating counts all that are open.
	awaitingTCP    map[flow]*negotiation
	awaitingStream map[streamKey]*negotiation
	negotiating    int
}

func newListener(h *Host, nw network, tcp *net.TCPListener, cfg ListenConfig, keepsTCP bool) *listener {
	cfg.Net = net.ListenConfig{} // its Control may refer to the handle
	l := &listener{
		host:           h,
		network:        nw,
		cfg:            cfg,
		backlog:        cmp.Or(cfg.Backlog, rsock.DefaultBacklog),
		keepsTCP:       keepsTCP,
		tcp:            tcp,
		streams:        map[Transport]*rsock.Listener{},
		unannounced:    new(Fallback),
		awaitingTCP:    map[flow]*negotiation{},
		awaitingStream: map[streamKey]*negotiation{},
		queue:          acceptqueue.New[net.Conn](nw.name, tcp.Addr()),
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	return l
}

func (l *listener) start() timedListener {
	l.workers.Go(l.acceptTCP)
	for transport, ln := range l.streams {
		l.workers.Go(func() { l.acceptStreams(transport, ln) })
	}
	return l.queue.HandOver(l)
}

// acceptTCP leaves connections in the kernel's queue, where they cost no
// descriptor, until Accept or an offer waits for one.
func (l *listener) acceptTCP() {
	for l.queue.AwaitDemand(l.expectsTCP) {
		tcp, err := l.tcp.AcceptTCP()
		switch {
		case err != nil:
			l.queue.Fail(err)
		case l.match(tcp):
		case l.cfg.admits(addrPortOf(tcp.RemoteAddr())):
			l.stayOnTCP(tcp, l.unannounced)
		default:
			reset(tcp)
		}
	}
}

func (l *listener) expectsTCP() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.awaitingTCP) > 0 && l.queue.Len() < l.backlog
}

// stayOnTCP queues a connection that stays on TCP, if that is allowed.
func (l *listener) stayOnTCP(tcp *net.TCPConn, why *Fallback) {
	if !l.keepsTCP || l.ctx.Err() != nil {
		reset(tcp)
		return
	}
	l.host.recordFallback(tcp, why)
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
	for _, conn := range unaccepted {
		reset(conn.(resettableConn))
	}
	return err
}
