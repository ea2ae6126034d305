package negotiate

import (
	"cmp"
	"context"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/internal/engine/acceptqueue"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/leaf/routes"
	"github.com/rsock-go/rnet/internal/negotiate/folder"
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
	// addr and ipv6Only are the TCP socket's. serves has the transports that are bound,
	// or that another process on a shared port has bound.
	addr     netip.AddrPort
	ipv6Only bool
	serves   [transportCount]bool
	// descriptors is what each has of ration.ListenerDescriptors.
	descriptors [transportCount]int64
	// routes is in the namespace of tcp, which a worker's thread may not be.
	// It is opened before the first stream listener.
	routes *routes.Table
	// post has the signs in the shared folder. postErr is why one that is wanted is nil.
	post    *folder.Post
	postErr error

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
	sharing
	puller

	// mu also keeps connections in the order of their dials, on their way to the queue.
	mu sync.Mutex
	offers
	shortage shortage
	streams  map[Transport]*stack.Listener
	members  map[[idSize]byte]*member
	// promised are the members that are held for a dialer's knock and can do without a path, oldest first.
	promised []*member
	doors    [folderDoor + 1]*door
}

func newListener(h *Host, nw network, cfg ListenConfig, keepsTCP bool) *listener {
	cfg.Net = net.ListenConfig{} // its Control may refer to the handle
	l := &listener{
		host: h, network: nw, cfg: cfg, backlog: cmp.Or(cfg.Backlog, rsock.DefaultBacklog), keepsTCP: keepsTCP,
		streams: map[Transport]*stack.Listener{}, started: make(chan struct{}), members: map[[idSize]byte]*member{},
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.offers, l.nowShared = newOffers(l.ctx), make(chan struct{})
	return l
}

func (l *listener) start(tcp *net.TCPListener) timedListener {
	l.cfg.Bind = nil // it may refer to the handle
	l.tcp, l.queue = tcp, acceptqueue.New[net.Conn](l.network.name, tcp.Addr())
	if raw, err := tcp.SyscallConn(); err == nil {
		l.netns = namespaceOf(raw)
	}
	for transport, ln := range l.streams {
		l.workers.Go(func() { l.acceptOffers(transport, ln) })
	}
	l.post.OnKnock(l.queue.RecheckDemand)
	l.workers.Go(l.tendSharedPort)
	l.workers.Go(l.acceptTCP)
	close(l.started)
	return &listenerHandle{l.queue.HandOver(l), l}
}

// discard ends a listener that has not started.
func (l *listener) discard() {
	l.cancel()
	close(l.started)
	l.post.Close()
	for _, ln := range l.streams {
		_ = ln.Close()
	}
	l.routes.Close()
	l.returnDescriptors(fastTransports[:]...)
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

// enqueue runs under the lock.
func (l *listener) enqueue(conn resettableConn) {
	if !l.queue.Push(conn) {
		reset(conn)
	} else if l.reserved {
		l.hurry() // its Accept is served, perhaps with an earlier connection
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

	l.endPulling()
	l.cancel()
	l.post.Close()
	if l.reusesPort { // until then the kernel picks it for connections that it will reset
		err = l.tcp.Close()
	}
	l.mu.Lock()
	streams := slices.Collect(maps.Values(l.streams))
	l.mu.Unlock()
	for _, ln := range streams {
		_ = ln.Close()
	}
	if !l.reusesPort { // last, so that whoever binds the port next finds all of it free
		err = l.tcp.Close()
	}
	l.workers.Wait()
	l.routes.Close()
	l.returnDescriptors(fastTransports[:]...)
	l.mu.Lock()
	l.releaseAll()
	for _, post := range l.posts {
		_ = post.Close()
	}
	l.mu.Unlock()
	for _, conn := range unaccepted {
		reset(conn.(resettableConn))
	}
	l.closeUnusedDoors()
	return err
}
