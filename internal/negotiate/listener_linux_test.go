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
	onEachTransport(t, func(t *testing.T, kind Kind, spawn func() process) {
		p, ln := spawn(), spawn().listen(ListenConfig{})
		for i := range 20 {
			sayAndCloseWrite(t, p.dial(ln, patient), fmt.Sprint(i))
		}
		for i := range 20 {
			server := accept(t, ln)
			requireKind(t, kind, server)
			requireStream(t, server, fmt.Sprint(i))
		}
	})
}

func TestConcurrentDialsAreEachAcceptedOnce(t *testing.T) {
	onEachTransport(t, func(t *testing.T, kind Kind, spawn func() process) {
		p, ln := spawn(), spawn().listen(ListenConfig{})
		var dials []func() (net.Conn, error)
		for range 32 {
			dials = append(dials, background(t, func() (net.Conn, error) { return Dial(p.ctx, "tcp", ln.Addr().String(), patient) }))
		}
		servers := map[string]net.Conn{}
		for range dials {
			server := accept(t, ln)
			servers[server.RemoteAddr().String()] = server
		}
		require.Len(t, servers, len(dials))
		for _, dialed := range dials {
			client, err := dialed()
			requireKind(t, kind, closing(t, client, err))
			requireExactStreams(t, client, servers[client.LocalAddr().String()])
		}
		requireNothingQueued(t, ln)
	})
}

func TestSwitchedConnectionKeepsItsSourcePort(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	client := p.dial(p.listen(ListenConfig{}), patient)
	requireKind(t, SHM, client)
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	defer func() { _ = unix.Close(fd) }()
	local := addrPortOf(client.LocalAddr())
	assert.ErrorIs(t, unix.Bind(fd, &unix.SockaddrInet4{Port: int(local.Port()), Addr: local.Addr().As4()}), unix.EADDRINUSE)
}

func TestBacklogBoundsOffers(t *testing.T) {
	onEachTransport(t, func(t *testing.T, kind Kind, spawn func() process) {
		p, ln := spawn(), spawn().listen(ListenConfig{Backlog: 2})
		clients := []net.Conn{p.dial(ln, patient), p.dial(ln, patient), p.dial(ln, patient)}
		requireKind(t, kind, clients[:2]...)
		requireReason(t, clients[2], ReasonRefused)
		require.ErrorContains(t, FallbackOf(clients[2]), "backlog is full")
		for _, client := range clients {
			requireExactStreams(t, client, accept(t, ln))
		}
		requireKind(t, kind, p.dial(ln, patient))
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
	requirePosted(t, l, newSource(t, l))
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

func TestWithdrawnAndExpiredOffersLeaveTheBoard(t *testing.T) {
	onEachTransport(t, func(t *testing.T, kind Kind, spawn func() process) {
		p, l := spawn(), negotiator(spawn().untimed().listen(ListenConfig{Backlog: 1}))
		from := newSource(t, l)
		stream, err := p.announce(kind, addrPortOf(l.Addr()), from.announcement)
		require.NoError(t, err)
		_, err = p.announce(kind, addrPortOf(l.Addr()), newSource(t, l).announcement)
		require.ErrorIs(t, err, wire.RefusedBacklog)
		reset(stream)
		requireEmptyBoard(t, l)

		server := spawn()
		server.noticeLifetime = brief
		l = negotiator(server.listen(ListenConfig{}))
		from = newSource(t, l)
		_, _ = p.announce(kind, addrPortOf(l.Addr()), from.announcement) // it may expire before it returns
		requireEmptyBoard(t, l)
		requireExactStreams(t, from.dial(), accept(t, l))
	})
}

func TestOfferWhoseStreamNeverOpensFreesItsTCPConnection(t *testing.T) {
	p := newProcess(t, HostConfig{RDMA: newAdapter(t)}).untimed()
	p.streamGrace = brief
	l := negotiator(p.listen(ListenConfig{}))
	from := newSource(t, l)
	requirePosted(t, l, from)
	requireExactStreams(t, from.dial(), accept(t, l))
}

func TestOfferWhoseDialerLeavesAmidTheHandshakeLeavesTheBoard(t *testing.T) {
	onEachTransport(t, func(t *testing.T, kind Kind, spawn func() process) {
		client := spawn()
		ctx, cancel := context.WithCancel(client.ctx)
		left := make(chan struct{})
		l := negotiator(spawn().untimed().listen(ListenConfig{Backlog: 1, Admit: func(netip.AddrPort) bool {
			cancel()
			<-left
			return true
		}}))
		_, err := Dial(ctx, "tcp", l.Addr().String(), patient)
		close(left)
		require.ErrorIs(t, err, context.Canceled)
		// The backlog's one place is free again once an offer is taken.
		require.Eventually(t, func() bool {
			stream, err := client.announce(kind, addrPortOf(l.Addr()), newSource(t, l).announcement)
			if err == nil {
				reset(stream)
			}
			return err == nil
		}, patience, time.Millisecond)
		requireEmptyBoard(t, l)
		requireKind(t, kind, client.dial(l, patient))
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
	require.EqualValues(t, 2, open.Load())

	require.NoError(t, ln.Close())
	assert.Zero(t, open.Load())
	assert.ErrorIs(t, negotiator(ln).tcp.Close(), net.ErrClosed)
	for _, conn := range unaccepted {
		requireReset(t, conn)
	}
	requireExactStreams(t, client, server)
	assert.ErrorIs(t, ln.Close(), net.ErrClosed)
}

func TestCloseRacesWithDialsAndAccepts(t *testing.T) {
	onEachTransport(t, func(t *testing.T, _ Kind, spawn func() process) {
		client, server := spawn(), spawn()
		for round := range 20 {
			ln := server.listen(ListenConfig{})
			// Every dial has reached the listener, so none can reach the port's next owner.
			d := &dialer{DialConfig: patient, placement: placement{host: client.Host}, network: network{name: "tcp"}}
			var running sync.WaitGroup
			for range 1 + round%4 {
				reached, err := d.offer(client.ctx, ln.Addr().(*net.TCPAddr))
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

	onEachTransport(t, func(t *testing.T, kind Kind, spawn func() process) {
		client, server := spawn(), spawn()
		for _, name := range []string{"tcp", kind.String()} {
			ln, err := Listen(server.ctx, name, anyLoopbackPort, cfg)
			closing(t, ln, err)
			accepted := background(t, ln.Accept)

			conn, err := Dial(client.ctx, name, ln.Addr().String(), patient)
			if name != "tcp" {
				require.ErrorIs(t, err, syscall.ECONNREFUSED)
				require.ErrorContains(t, err, "does not admit")
			} else if !errors.Is(err, syscall.ECONNRESET) {
				requireReason(t, closing(t, conn, err), ReasonRefused)
				requireReset(t, conn)
			}

			conn, err = Dial(client.ctx, name, ln.Addr().String(), fromAllowed)
			requireKind(t, kind, closing(t, conn, err))
			peer, err := accepted()
			requireExactStreams(t, conn, closing(t, peer, err))
		}
	})
}

func TestForbiddingTCP(t *testing.T) {
	onEachTransport(t, func(t *testing.T, kind Kind, spawn func() process) {
		only := patient
		only.Transports = []Kind{kind}
		p, plain := spawn(), listenPlain(t)
		_, err := Dial(p.ctx, "tcp", plain.Addr().String(), only)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.ErrorContains(t, err, "tcp: excluded by the Transports option")
		requireNothingQueued(t, plain)

		ln := spawn().listen(ListenConfig{Options: only.Options})
		refused := dialPlain(t, ln)
		client, server := p.dial(ln, only), accept(t, ln)
		requireKind(t, kind, client, server)
		requireReset(t, refused)
	})
}

func TestReusedPortServesTCPOnly(t *testing.T) {
	var cfg ListenConfig
	cfg.Net.Control = func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) {
			assert.NoError(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1))
		})
	}
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	ln := p.listen(cfg)
	requireReason(t, p.dial(ln, patient), ReasonRefused)
	assert.ErrorIs(t, FallbackOf(accept(t, ln)), errReusePort)
	assert.EqualValues(t, 1, p.Fallbacks()[ReasonRestricted])
}

func TestResetConnectionInTheKernelsQueueIsNotTakenForItsSuccessor(t *testing.T) {
	for _, multipath := range []bool{false, true} {
		p := newProcess(t, HostConfig{SHM: newSHM(t)})
		var cfg ListenConfig
		cfg.Net.SetMultipathTCP(multipath)
		ln := p.listen(cfg)
		from := newSource(t, ln)
		earlier := from.dial()
		require.NoError(t, send(earlier, 'x'))
		reset(earlier.(*net.TCPConn))

		again := DialConfig{NegotiationTimeout: patience / 4}
		again.Net.LocalAddr = earlier.LocalAddr()
		again.Net.Control = setOption(syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
		client := p.dial(ln, again)
		requireKind(t, SHM, client)
		require.NoError(t, expect(accept(t, ln), 'x'))
		requireExactStreams(t, client, accept(t, ln))
	}
}
