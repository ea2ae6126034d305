package negotiate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

func TestDialsWriteBeforeAcceptAndKeepTheirOrder(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		p, ln := spawn(), spawn().listen(ListenConfig{})
		for i := range 20 {
			sayAndCloseWrite(t, p.dial(ln, patient), fmt.Sprint(i))
		}
		for i := range 20 {
			server := accept(t, ln)
			requireTransport(t, transport, server)
			requireStream(t, server, fmt.Sprint(i))
		}
	})
}

func TestConcurrentDialsAreEachAcceptedOnce(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		p, ln := spawn(), spawn().listen(ListenConfig{})
		var dials []func() (net.Conn, error)
		for range 32 {
			dials = append(dials, background(t, func() (net.Conn, error) { return p.Dial("tcp", ln.Addr().String(), patient) }))
		}
		servers := map[string]net.Conn{}
		for range dials {
			server := accept(t, ln)
			servers[server.RemoteAddr().String()] = server
		}
		require.Len(t, servers, len(dials))
		for _, dialed := range dials {
			client, err := dialed()
			requireTransport(t, transport, closing(t, client, err))
			requireExactStreams(t, client, servers[client.LocalAddr().String()])
		}
		requireNothingQueued(t, ln)
	})
}

func TestBacklogBoundsOffers(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		p, ln := spawn(), spawn().listen(ListenConfig{Backlog: 2})
		clients := []net.Conn{p.dial(ln, patient), p.dial(ln, patient), p.dial(ln, patient)}
		requireTransport(t, transport, clients[:2]...)
		requireReason(t, clients[2], ReasonRefused)
		require.ErrorContains(t, FallbackOf(clients[2]), "backlog is full")
		for _, client := range clients {
			requireExactStreams(t, client, accept(t, ln))
		}
		requireTransport(t, transport, p.dial(ln, patient))
	})
}

// kernelQueue returns the length of the kernel's accept queue, and its limit.
func kernelQueue(t *testing.T, l *listener) (length, limit int) {
	control(l.tcp, func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); assert.NoError(t, err) {
			length, limit = int(info.Unacked), int(info.Sacked)
		}
	})
	return length, limit
}

func TestBacklogBoundsPlainClients(t *testing.T) {
	const backlog = 3
	l := negotiator(newProcess(t, HostConfig{RDMA: newAdapter(t)}).untimed().listen(ListenConfig{Backlog: backlog}))
	_, limit := kernelQueue(t, l)
	require.Equal(t, backlog, limit)

	// While an offer stands, the listener searches the kernel's queue for it.
	requireOfferTaken(t, l)
	var clients []net.Conn
	for range 2 * backlog {
		clients = append(clients, dialPlain(t, l))
	}
	require.Eventually(t, func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		length, _ := kernelQueue(t, l)
		return l.queue.Len() == backlog && length == backlog
	}, patience, time.Millisecond)

	var want, got []string
	for _, client := range clients {
		want, got = append(want, client.LocalAddr().String()), append(got, accept(t, l).RemoteAddr().String())
	}
	assert.ElementsMatch(t, want, got)
}

func TestWithdrawnAndExpiredOffersAreForgotten(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		p, l := spawn(), negotiator(spawn().untimed().listen(ListenConfig{Backlog: 1}))
		stream, err := p.makeOffer(transport, addrPortOf(l.Addr()), offerTo(l))
		require.NoError(t, err)
		_, err = p.makeOffer(transport, addrPortOf(l.Addr()), offerTo(l))
		require.ErrorIs(t, err, wire.RefusedBacklog)
		stream.Reset()
		requireNoNegotiation(t, l)

		server := spawn()
		server.offerLifetime = brief
		l = negotiator(server.listen(ListenConfig{}))
		_, _ = p.makeOffer(transport, addrPortOf(l.Addr()), offerTo(l)) // it may expire before it returns
		requireNoNegotiation(t, l)
		requireExactStreams(t, dialPlain(t, l), accept(t, l))
	})
}

func TestOfferWhoseStreamNeverOpensFreesItsTCPConnection(t *testing.T) {
	p := newProcess(t, HostConfig{RDMA: newAdapter(t)}).untimed()
	p.joinGrace = brief
	l := negotiator(p.listen(ListenConfig{}))
	requireOfferTaken(t, l)
	tcp := dialMarked(t, l, mark{transport: RDMA})
	readGreeting(t, tcp)
	server := accept(t, l)
	require.ErrorIs(t, FallbackOf(server), errNoRequest)
	requireExactStreams(t, tcp, server)

	// The offer still draws connections from the kernel's queue, and holds them only briefly.
	l.mu.Lock()
	p.joinGrace = time.Hour
	l.mu.Unlock()
	for range 2 {
		readGreeting(t, dialMarked(t, l, mark{transport: RDMA}))
	}
	require.ErrorIs(t, FallbackOf(accept(t, l)), errNoRequest)
}

// A connection whose offer has been withdrawn must not stand in for the next dial's.
func TestAbandonedDialDoesNotCostAnotherItsOffer(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		p, l := spawn(), negotiator(spawn().untimed().listen(ListenConfig{}))
		first, err := p.makeOffer(transport, addrPortOf(l.Addr()), offerTo(l))
		require.NoError(t, err)
		abandoned := p.dialByHand(transport, l)
		abandoned.stream.Reset()
		require.Eventually(t, func() bool {
			l.mu.Lock()
			defer l.mu.Unlock()
			return l.negotiating == 1
		}, patience, time.Millisecond)

		// Nobody is in Accept, and a bare path needs its connection to be held.
		tcp := dialMarked(t, l, mark{transport: transport})
		g := readGreeting(t, tcp)
		require.NoError(t, join(t.Context(), first, transport, &g.secret, 0, termBare))
		servers := map[string]net.Conn{}
		for range 2 {
			server := accept(t, l)
			servers[server.RemoteAddr().String()] = server
		}
		requireTransport(t, transport, servers[tcp.LocalAddr().String()])
		requireExactStreams(t, abandoned.tcp, servers[abandoned.tcp.LocalAddr().String()])
		requireNoNegotiation(t, l)
	})
}

func TestConnectionIsNotHeldForALaterOffer(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		p, l := spawn(), spawn().untimed().listen(ListenConfig{})
		h := p.dialByHand(transport, l)
		_, err := p.makeOffer(transport, addrPortOf(l.Addr()), offerTo(l))
		require.NoError(t, err)
		h.stream.Reset()
		require.ErrorIs(t, FallbackOf(accept(t, l)), errNoOffer)
	})
}

func TestBacklogBoundsTheConnectionsThatAreHeld(t *testing.T) {
	l := negotiator(newProcess(t, HostConfig{RDMA: newAdapter(t)}).untimed().listen(ListenConfig{Backlog: 2}))
	requireOfferTaken(t, l)
	oldest := dialMarked(t, l, mark{transport: RDMA})
	readGreeting(t, oldest)
	for range 2 {
		dialMarked(t, l, mark{transport: RDMA})
	}
	server := accept(t, l)
	require.ErrorIs(t, FallbackOf(server), wire.RefusedBacklog)
	requireExactStreams(t, oldest, server)
	requireNothingQueued(t, l)
}

func TestOfferWhoseDialerLeavesAmidTheHandshakeIsForgotten(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		client := spawn()
		ctx, cancel := context.WithCancel(client.ctx)
		left := make(chan struct{})
		l := negotiator(spawn().untimed().listen(ListenConfig{Backlog: 1, Admit: func(netip.AddrPort) bool {
			cancel()
			<-left
			return true
		}}))
		_, err := Dial(ctx, "tcp", l.Addr().String(), DialConfig{Options: Options{Host: client.Host}, NegotiationTimeout: patience})
		close(left)
		require.ErrorIs(t, err, context.Canceled)
		// The backlog's one place is free again once an offer is taken.
		require.Eventually(t, func() bool {
			stream, err := client.makeOffer(transport, addrPortOf(l.Addr()), offerTo(l))
			if err == nil {
				stream.Reset()
			}
			return err == nil
		}, patience, time.Millisecond)
		requireNoNegotiation(t, l)
		requireTransport(t, transport, client.dial(l, patient))
	})
}

// countingProvider counts the listeners that are open.
type (
	countingProvider struct {
		ibv.Provider
		open *atomic.Int32
	}
	countedListener struct {
		ibv.Listener
		closed func()
	}
)

func (p countingProvider) Listen(addr netip.AddrPort, opts ibv.ListenOptions) (ibv.Listener, error) {
	ln, err := p.Provider.Listen(addr, opts)
	if err != nil {
		return nil, err
	}
	p.open.Add(1)
	return countedListener{ln, sync.OnceFunc(func() { p.open.Add(-1) })}, nil
}

func (l countedListener) Close() error {
	defer l.closed()
	return l.Listener.Close()
}

func TestCloseResetsTheUnacceptedAndFreesEveryPort(t *testing.T) {
	var open atomic.Int32
	adapter := newAdapter(t)
	ln := newProcess(t, HostConfig{
		SHM:  countingProvider{newSHM(t), &open},
		RDMA: countingProvider{adapter, &open},
	}).listen(ListenConfig{})
	local, remote := newProcess(t, HostConfig{SHM: newSHM(t)}), newProcess(t, HostConfig{RDMA: adapter})
	client, server := local.dial(ln, patient), accept(t, ln)
	unaccepted := []net.Conn{dialPlain(t, ln), local.dial(ln, patient), remote.dial(ln, patient)}
	require.EqualValues(t, 4, open.Load(), "a port and a door on each transport")

	require.NoError(t, ln.Close())
	assert.EqualValues(t, 2, open.Load(), "the doors stay for the accepted connection")
	assert.ErrorIs(t, negotiator(ln).tcp.Close(), net.ErrClosed)
	for _, conn := range unaccepted {
		requireReset(t, conn)
	}
	requireExactStreams(t, client, server)
	assert.ErrorIs(t, ln.Close(), net.ErrClosed)
	require.NoError(t, server.Close())
	require.Eventually(t, func() bool { return open.Load() == 0 }, patience, time.Millisecond)
}

func TestCloseRacesWithDialsAndAccepts(t *testing.T) {
	onEachTransport(t, func(t *testing.T, _ Transport, spawn func() process) {
		client, server := spawn(), spawn()
		for round := range 20 {
			ln := server.listen(ListenConfig{})
			// Every dial has reached the listener, so none can reach the port's next owner.
			d := &dialer{DialConfig: patient, placement: placement{host: client.Host}, network: network{name: "tcp"}}
			var running sync.WaitGroup
			for range 1 + round%4 {
				reached, err := d.startAttempt(client.ctx, ln.Addr().(*net.TCPAddr))
				require.NoError(t, err)
				running.Go(func() {
					if conn, err := reached.finish(client.ctx); err == nil {
						_ = conn.Close()
					}
				})
			}
			acceptor := background(t, func() (int, error) {
				for n := 0; ; n++ {
					conn, err := ln.Accept()
					if err != nil {
						return n, err
					}
					_ = conn.Close()
				}
			})
			require.NoError(t, ln.Close())
			_, err := acceptor()
			require.ErrorIs(t, err, net.ErrClosed)
			running.Wait()
		}
	})
}

func TestAcceptDeadline(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	ln := p.listen(ListenConfig{})
	blocked := background(t, ln.Accept)
	setDeadline(t, ln, brief)
	_, err := blocked()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	client := p.dial(ln, patient)
	_, err = ln.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded, "an expired deadline beats a waiting connection")
	requireExactStreams(t, client, accept(t, ln))
}

func TestAdmit(t *testing.T) {
	allowed := netip.MustParseAddr("127.0.0.2")
	cfg := ListenConfig{Admit: func(peer netip.AddrPort) bool { return peer.Addr() == allowed }}
	fromAllowed := patient
	fromAllowed.Net.LocalAddr = &net.TCPAddr{IP: allowed.AsSlice()}

	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		client, server := spawn(), spawn()
		for _, name := range []string{"tcp", transport.String()} {
			ln, err := server.Listen(name, anyLoopbackPort, cfg)
			closing(t, ln, err)
			accepted := background(t, ln.Accept)

			conn, err := client.Dial(name, ln.Addr().String(), patient)
			if name != "tcp" {
				require.ErrorIs(t, err, syscall.ECONNREFUSED)
				require.ErrorContains(t, err, "does not admit")
			} else if !errors.Is(err, syscall.ECONNRESET) {
				requireReason(t, closing(t, conn, err), ReasonRefused)
				requireReset(t, conn)
			}

			conn, err = client.Dial(name, ln.Addr().String(), fromAllowed)
			requireTransport(t, transport, closing(t, conn, err))
			peer, err := accepted()
			requireExactStreams(t, conn, closing(t, peer, err))
		}
	})
}

func TestForbiddingTCP(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		only := patient
		only.Transports = []Transport{transport}
		p, plain := spawn(), listenPlain(t)
		_, err := p.Dial("tcp", plain.Addr().String(), only)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.ErrorContains(t, err, "tcp: excluded by the Transports option")
		requireNothingQueued(t, plain)

		ln := spawn().listen(ListenConfig{Options: only.Options})
		refused := dialPlain(t, ln)
		client, server := p.dial(ln, only), accept(t, ln)
		requireTransport(t, transport, client, server)
		requireReset(t, refused)
	})
}

func TestResetConnectionInTheKernelsQueueIsNotTakenForItsSuccessor(t *testing.T) {
	for _, multipath := range []bool{false, true} {
		p := newProcess(t, HostConfig{SHM: newSHM(t)})
		var cfg ListenConfig
		cfg.Net.SetMultipathTCP(multipath)
		ln := p.listen(cfg)
		again := DialConfig{NegotiationTimeout: patience / 4}
		again.Net.LocalAddr = net.TCPAddrFromAddrPort(netip.MustParseAddrPort(closedPort(t)))
		again.Net.Control = setOption(syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
		marking := again.Net
		marking.Control = func(network, address string, raw syscall.RawConn) error {
			return errors.Join(again.Net.Control(network, address, raw), setMark(raw, true, mark{transport: SHM}))
		}
		earlier, err := marking.Dial("tcp", ln.Addr().String())
		require.NoError(t, send(closing(t, earlier, err), 'x'))
		reset(earlier.(*net.TCPConn))

		client := p.dial(ln, again)
		requireTransport(t, SHM, client)
		requireNext(t, accept(t, ln), 'x')
		requireExactStreams(t, client, accept(t, ln))
	}
}
