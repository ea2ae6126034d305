package negotiate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/leaf/logging"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

func TestMatrixOfEnds(t *testing.T) {
	type end struct {
		name            string
		rnet, shm, rdma bool
	}
	ends := []end{
		{name: "plain"},
		{name: "nothing", rnet: true},
		{name: "shm", rnet: true, shm: true},
		{name: "adapter", rnet: true, rdma: true},
		{name: "both", rnet: true, shm: true, rdma: true},
	}
	for _, c := range ends {
		for _, s := range ends {
			t.Run(c.name+" to "+s.name, func(t *testing.T) {
				adapter := newAdapter(t)
				spawn := func(e end) process {
					var cfg HostConfig
					if e.shm {
						cfg.SHM = newSHM(t)
					}
					if e.rdma {
						cfg.RDMA = adapter
					}
					return newProcess(t, cfg)
				}
				var ln net.Listener
				if s.rnet {
					ln = spawn(s).listen(ListenConfig{})
				} else {
					ln = listenPlain(t)
				}
				var client net.Conn
				if c.rnet {
					client = spawn(c).dial(ln, patient)
				} else {
					client = dialPlain(t, ln)
				}
				server := accept(t, ln)

				want := TCP
				if c.shm && s.shm {
					want = SHM
				} else if c.rdma && s.rdma {
					want = RDMA
				}
				requireTransport(t, want, client, server)
				assert.Equal(t, want == TCP && c.rnet, FallbackOf(client) != nil)
				assert.Equal(t, want == TCP && s.rnet, FallbackOf(server) != nil)
				for _, conn := range []net.Conn{client, server} {
					_, isBare := conn.(*net.TCPConn)
					assert.Equal(t, want == TCP, isBare)
				}
				assert.Equal(t, ln.Addr().String(), client.RemoteAddr().String())
				assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
				assert.Equal(t, client.RemoteAddr().String(), server.LocalAddr().String())
				requireExactStreams(t, client, server)
				requireNothingQueued(t, ln)
			})
		}
	}
}

// A mappedCluster has a server at serverHost and a client at 127.0.0.2, whose
// adapters have other addresses.
type mappedCluster struct {
	server, client, stranger     process
	serverAdapter, clientAdapter *ibvtest.Host
	dial                         DialConfig
	listen                       ListenConfig
}

func newMappedCluster(t *testing.T) mappedCluster {
	fabric := newFabric(t)
	c := mappedCluster{serverAdapter: fabric.Host(serverFabricAddr), clientAdapter: fabric.Host(clientFabricAddr), dial: patient}
	c.server = newProcess(t, HostConfig{RDMA: c.serverAdapter})
	c.client = newProcess(t, HostConfig{RDMA: c.clientAdapter})
	c.stranger = newProcess(t, HostConfig{RDMA: fabric.Host(strangerFabricAddr)})
	c.dial.Net.LocalAddr = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}
	c.dial.FabricAddr = func(host netip.Addr) netip.Addr {
		return map[string]netip.Addr{serverHost: serverFabricAddr, "127.0.0.2": clientFabricAddr}[host.String()]
	}
	c.listen.FabricAddr = c.dial.FabricAddr
	return c
}

func TestFabricAddr(t *testing.T) {
	c := newMappedCluster(t)
	ln := c.server.listen(c.listen)
	client, server := c.client.dial(ln, c.dial), accept(t, ln)
	requireTransport(t, RDMA, client, server)
	assert.Equal(t, "127.0.0.2", addrPortOf(server.RemoteAddr()).Addr().String())
	assert.Equal(t, ln.Addr().String(), client.RemoteAddr().String())
	requireExactStreams(t, client, server)

	t.Run("another host cannot speak for the client", func(t *testing.T) {
		requireReason(t, c.stranger.dial(ln, c.dial), ReasonRefused)
	})
	t.Run("the listener needs the map", func(t *testing.T) {
		cfg := ListenConfig{Options: Options{FabricAddr: func(host netip.Addr) netip.Addr {
			return map[string]netip.Addr{serverHost: serverFabricAddr}[host.String()]
		}}}
		conn := c.client.dial(c.server.listen(cfg), c.dial)
		requireReason(t, conn, ReasonRefused)
		assert.ErrorContains(t, FallbackOf(conn), "FabricAddr")
	})
	t.Run("no route", func(t *testing.T) {
		cfg := c.dial
		cfg.FabricAddr = func(netip.Addr) netip.Addr { return netip.MustParseAddr("2001:db8::99") }
		conn := c.client.dial(ln, cfg)
		requireReason(t, conn, ReasonNoRoute)
		assert.ErrorIs(t, FallbackOf(conn), ibv.ErrNoRoute)
		assert.ErrorContains(t, FallbackOf(conn), "no adapter routes to 2001:db8::99")
	})
	t.Run("a neighbour that does not answer", func(t *testing.T) {
		cfg := c.dial
		cfg.FabricAddr = func(netip.Addr) netip.Addr { return netip.MustParseAddr("192.0.2.99") }
		requireReason(t, c.client.dial(ln, cfg), ReasonUnanswered)
	})
	t.Run("network rdma", func(t *testing.T) {
		ln, err := c.server.Listen("rdma", anyLoopbackPort, c.listen)
		closing(t, ln, err)
		address := fmt.Sprint(serverHost+":", addrPortOf(ln.Addr()).Port())
		conn, err := c.client.Dial("rdma", address, DialConfig{Options: c.dial.Options})
		requireExactStreams(t, closing(t, conn, err), accept(t, ln))
	})
}

func TestSilentFabricLeavesTimeForTCP(t *testing.T) {
	o := attempt{dialer: &dialer{DialConfig: DialConfig{NegotiationTimeout: 24 * time.Hour}}}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Hour)
	defer cancel()
	assert.InDelta(t, time.Hour, o.waitLimit(ctx), float64(10*time.Minute))
}

func TestServerThatGainsRnetIsUsedAtOnce(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		client, server := spawn(), spawn()
		plain := listenPlain(t)
		requireReason(t, client.dial(plain, patient), ReasonRefused)
		require.NoError(t, accept(t, plain).Close())

		// Taking over the socket stands for a restart, and cannot lose the port.
		l := newListener(server.Host, network{name: "tcp"}, ListenConfig{}, true)
		l.bindStreams(addrPortOf(plain.Addr()), false, exclusions{})
		closing(t, l.start(plain.(*net.TCPListener)), nil)
		if errors.Is(l.unannounced, syscall.EADDRINUSE) {
			t.Skip("another process holds the shm name")
		}
		requireTransport(t, transport, client.dial(l, patient))
	})
}

func TestRunningOutOfMemoryFallsBack(t *testing.T) {
	for _, poor := range []string{"client", "server"} {
		t.Run(poor, func(t *testing.T) {
			adapter := newAdapter(t)
			configs := map[string]HostConfig{"client": {RDMA: adapter}, "server": {RDMA: adapter}}
			configs[poor] = HostConfig{RDMA: memoryless{adapter}}
			ln := newProcess(t, configs["server"]).listen(ListenConfig{})
			client, server := newProcess(t, configs["client"]).connect(ln, patient)
			requireTransport(t, TCP, client, server)
			if poor == "client" {
				requireReason(t, client, ReasonNoMemory)
			}
			requireExactStreams(t, client, server)
		})
	}
}

// memoryless is a provider that cannot make a queue pair.
type (
	memoryless         struct{ ibv.Provider }
	memorylessListener struct{ ibv.Listener }
	memorylessEndpoint struct{ ibv.Endpoint }
)

func (p memoryless) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	e, err := p.Provider.Resolve(ctx, dst, opts)
	return memorylessEndpoint{e}, err
}

func (p memoryless) Listen(addr netip.AddrPort, opts ibv.ListenOptions) (ibv.Listener, error) {
	ln, err := p.Provider.Listen(addr, opts)
	return memorylessListener{ln}, err
}

func (l memorylessListener) Accept() (ibv.Endpoint, error) {
	e, err := l.Listener.Accept()
	return memorylessEndpoint{e}, err
}

func (memorylessEndpoint) CreateQP(ibv.PD, ibv.QPConfig) (ibv.QP, error) { return nil, syscall.ENOMEM }

type unbindable struct{ ibv.Provider }

func (unbindable) Listen(netip.AddrPort, ibv.ListenOptions) (ibv.Listener, error) {
	return nil, syscall.EADDRINUSE
}

type lockedLog struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *lockedLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *lockedLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func TestFailedBindsAndFallbacksAreLogged(t *testing.T) {
	var log lockedLog
	logging.Set(slog.New(slog.NewTextHandler(&log, nil)))
	defer logging.Set(nil)

	p := newProcess(t, HostConfig{SHM: unbindable{}, RDMA: unbindable{}})
	ln := p.listen(ListenConfig{})
	client, server := dialPlain(t, ln), accept(t, ln)
	assert.ErrorIs(t, FallbackOf(server), syscall.EADDRINUSE)
	requireExactStreams(t, client, server)
	assert.Equal(t, 2, strings.Count(log.String(), `level=WARN msg="listener does not serve a transport"`))
	assert.Eventually(t, func() bool {
		return strings.Count(log.String(), `msg="connection stays on kernel TCP" local=`+ln.Addr().String()) == 1
	}, patience, time.Millisecond)

	_, err := p.Listen("tcp", anyLoopbackPort, ListenConfig{Options: Options{Transports: []Transport{RDMA}}})
	assert.ErrorIs(t, err, syscall.EADDRINUSE, "with no transport left")
}

func TestFallbackReasonGoesWithItsConnection(t *testing.T) {
	var table fallbackTable
	ln, why := listenPlain(t), new(Fallback)
	add := func() *net.TCPConn {
		conn, err := net.DialTCP("tcp", nil, ln.Addr().(*net.TCPAddr))
		require.NoError(t, err)
		table.add(conn, why)
		require.NoError(t, conn.Close())
		return conn
	}
	kept := add()
	for i := range 3 * minSweep {
		if add(); i%(minSweep/4) == 0 {
			runtime.GC()
		}
	}
	assert.LessOrEqual(t, len(table.entries), minSweep)
	assert.Same(t, why, table.find(kept), "after Close too")
	assert.Nil(t, table.find(new(net.TCPConn)))
}

func TestOpenFallbacksAreThoseNotClosed(t *testing.T) {
	var table fallbackTable
	ln, why := listenPlain(t), new(Fallback)
	var conns [2]*net.TCPConn
	for i := range conns {
		conn, err := net.DialTCP("tcp", nil, ln.Addr().(*net.TCPAddr))
		require.NoError(t, err)
		table.add(conn, why)
		conns[i] = conn
	}
	defer conns[1].Close()
	require.NoError(t, conns[0].Close())
	runtime.GC()
	var found []net.Addr
	for conn := range table.open {
		found = append(found, conn.LocalAddr())
	}
	assert.Equal(t, []net.Addr{conns[1].LocalAddr()}, found)
}
