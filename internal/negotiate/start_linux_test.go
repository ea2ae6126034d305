package negotiate

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

// A dawdler pauses where a busy machine might: before a bind, and after a refusal.
type (
	dawdler          struct{ ibv.Provider }
	dawdlingEndpoint struct{ ibv.Endpoint }
)

func dawdle(now bool) {
	if now {
		time.Sleep(rand.N(2 * time.Millisecond))
	}
}

func (d dawdler) Listen(addr netip.AddrPort, opts ibv.ListenOptions) (ibv.Listener, error) {
	dawdle(true)
	return d.Provider.Listen(addr, opts)
}

func (d dawdler) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	e, err := d.Provider.Resolve(ctx, dst, opts)
	dawdle(err != nil)
	return dawdlingEndpoint{e}, err
}

func (e dawdlingEndpoint) Connect(ctx context.Context, params ibv.ConnParams) ([]byte, error) {
	reply, err := e.Endpoint.Connect(ctx, params)
	dawdle(err != nil)
	return reply, err
}

func (p process) dawdling(transport Transport) process {
	open := p.stacks[transport].open
	p.stacks[transport].open = func() (ibv.Provider, error) {
		provider, err := open()
		return dawdler{provider}, err
	}
	return p
}

func TestWorkersThatRedialAllGetThePath(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		client, server := spawn().dawdling(transport), spawn().untimed().dawdling(transport)
		for range 50 {
			address := closedPort(t)
			var workers []func() (net.Conn, error)
			var refused sync.WaitGroup
			for range 8 {
				refused.Add(1)
				once := sync.OnceFunc(refused.Done)
				workers = append(workers, background(t, func() (net.Conn, error) {
					for ; ; time.Sleep(time.Millisecond) {
						conn, err := client.Dial("tcp", address, patient)
						if once(); !errors.Is(err, syscall.ECONNREFUSED) {
							return conn, err
						}
					}
				}))
			}
			refused.Wait()
			ln, err := server.Listen("tcp", address, ListenConfig{})
			closing(t, ln, err)
			var conns []net.Conn
			for _, dialed := range workers {
				conn, err := dialed()
				requireTransport(t, transport, closing(t, conn, err))
				conns = append(conns, conn)
			}
			for range workers {
				conns = append(conns, accept(t, ln))
			}
			requireTransport(t, transport, conns...)
			for _, conn := range conns {
				reset(conn.(resettableConn))
			}
			requireNoNegotiation(t, negotiator(ln))
			require.NoError(t, ln.Close())
		}
	})
}

// dialAcross runs meanwhile between a dial's offer and its SYN.
func (p process) dialAcross(address string, meanwhile func()) net.Conn {
	dst := netip.MustParseAddrPort(address)
	d := &dialer{DialConfig: patient, placement: placement{host: p.Host}, network: network{name: "tcp"}}
	a := &attempt{dialer: d, addr: net.TCPAddrFromAddrPort(dst), dst: dst}
	kernel := net.Dialer{ControlContext: func(ctx context.Context, _, _ string, raw syscall.RawConn) error {
		defer meanwhile()
		return a.prepare(ctx, raw, nil)
	}}
	tcp, err := kernel.DialContext(p.ctx, "tcp", address)
	require.NoError(p.t, err)
	a.tcp = tcp.(*net.TCPConn)
	conn, err := a.finish(p.ctx)
	return closing(p.t, conn, err)
}

func TestServerThatStartsAmidADialGetsALateOffer(t *testing.T) {
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		for _, accepting := range []bool{false, true} {
			var ln net.Listener
			var accepted func() (net.Conn, error)
			address := closedPort(t)
			client := spawn().dialAcross(address, func() {
				started, err := spawn().untimed().Listen("tcp", address, ListenConfig{})
				if ln = closing(t, started, err); accepting {
					accepted = background(t, ln.Accept)
				}
			})
			if !accepting {
				accepted = ln.Accept
			}
			server, err := accepted()
			requireTransport(t, transport, client, closing(t, server, err))
			requireExactStreams(t, client, server)
		}
	})
}

// A bindWatcher calls its hook ahead of each Listen.
type bindWatcher struct {
	ibv.Provider
	binding func()
}

func (w bindWatcher) Listen(addr netip.AddrPort, opts ibv.ListenOptions) (ibv.Listener, error) {
	w.binding()
	return w.Provider.Listen(addr, opts)
}

func TestTCPListensLast(t *testing.T) {
	address, binds := closedPort(t), 0
	binding := func() {
		binds++
		_, err := net.Dial("tcp", address)
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	}
	p := newProcess(t, HostConfig{SHM: bindWatcher{newSHM(t), binding}, RDMA: bindWatcher{newAdapter(t), binding}})
	ln, err := p.Listen("tcp", address, ListenConfig{})
	closing(t, ln, err)
	assert.Equal(t, 2, binds)
}

func TestPlainServerThatFollowsRefusalsGetsPlainTCP(t *testing.T) {
	onEachTransport(t, func(t *testing.T, _ Transport, spawn func() process) {
		p, address := spawn(), closedPort(t)
		for range 2 * promptFailureRun {
			_, err := p.Dial("tcp", address, patient)
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
		}
		ln, err := net.Listen("tcp", address)
		closing(t, ln, err)
		for range 2 * promptFailureRun {
			client, server := p.connect(ln, patient)
			require.IsType(t, (*net.TCPConn)(nil), client)
			requireReason(t, client, ReasonRefused)
			requireExactStreams(t, client, server)
		}
	})
}

// Workers whose refusals overlap must not make a run of failures between them, even for a moment.
func TestRefusedConnectLeavesNoFailureToRecall(t *testing.T) {
	p, address := newProcess(t, HostConfig{RDMA: newAdapter(t)}), closedPort(t)
	_, err := p.Dial("tcp", address, patient)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	assert.Nil(t, p.failures.table, "something was recorded")
}
