package anchor_test

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/internal/anchor"
	"github.com/rsock-go/rnet/internal/anchor/anchortest"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

var seeds = flag.Uint64("seeds", 16, "how many seeds of the simulators to try, where timing matters")

var simulatedAddrs = [2]netip.Addr{testbed.SimulatedClient, testbed.SimulatedServer}

// A rig is two processes. The first dials, and the second listens.
type rig struct {
	t         *testing.T
	transport string
	stacks    [2]*stack.Stack
	group     anchor.Group
	door      anchortest.Door
	config    stack.Config
	// tcpBuffer is the least size of a simulated socket's buffers. With zero the sockets are the kernel's.
	tcpBuffer int
	// seed chooses the simulated sockets' delays and sizes.
	seed uint64
	// hosts are nil on shm.
	hosts [2]*ibvtest.Host
	// teardown is how long the first host takes to disconnect, in nanoseconds.
	teardown atomic.Int64
	// listening has the second process's ends, by number.
	listening [256]atomic.Pointer[anchor.Conn]
	count     byte
}

// A pair is a connection. Its link is nil if its sockets are the kernel's.
type pair struct {
	ends   [2]*anchor.Handle
	link   *anchortest.Link
	keeper anchortest.Keeper
	joins  atomic.Int32
	// number is the listening end's, at the door.
	number byte
}

func (p *pair) conn(end int) *anchor.Conn { return anchor.ConnOf(p.ends[end]) }

// onBoth runs body on the simulators, and on loopback TCP with shm.
func onBoth(t *testing.T, body func(*testing.T, *rig)) {
	t.Run("simulated", func(t *testing.T) { simulated(t, ibvtest.Config{MaxDelay: 50 * time.Microsecond}, body) })
	t.Run("shm", func(t *testing.T) { body(t, newSHMRig(t)) })
}

func simulated(t *testing.T, cfg ibvtest.Config, body func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		fabric := ibvtest.NewFabric(t, cfg)
		t.Cleanup(func() { time.Sleep(time.Minute) }) // for what closes in the background
		r := &rig{t: t, transport: "rdma", tcpBuffer: 1 << 20, seed: cfg.Seed, config: stack.Config{SpinTime: -1, KeepAlive: -1}}
		r.hosts = [2]*ibvtest.Host{fabric.Host(simulatedAddrs[0]), fabric.Host(simulatedAddrs[1])}
		r.open(simulatedAddrs[1], slowProvider{r.hosts[0], &r.teardown}, r.hosts[1])
		body(t, r)
	})
}

// overSeeds runs body with many orders of the two carriers' deliveries.
func overSeeds(t *testing.T, body func(*testing.T, *rig)) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			simulated(t, ibvtest.Config{MaxDelay: 50 * time.Microsecond, Seed: seed}, body)
		})
	}
}

type slowProvider struct {
	ibv.Provider
	delay *atomic.Int64
}

func (p slowProvider) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	endpoint, err := p.Provider.Resolve(ctx, dst, opts)
	return slowEndpoint{endpoint, p.delay}, err
}

type slowEndpoint struct {
	ibv.Endpoint
	delay *atomic.Int64
}

func (e slowEndpoint) Disconnect() error {
	time.Sleep(time.Duration(e.delay.Load()))
	return e.Endpoint.Disconnect()
}

func newSHMRig(t *testing.T) *rig {
	provider, err := shm.New(shm.Config{})
	require.NoError(t, err)
	r := &rig{t: t, transport: "shm"}
	r.open(netip.MustParseAddr("127.0.0.1"), provider, provider)
	return r
}

func (r *rig) open(addr netip.Addr, providers ...ibv.Provider) {
	var err error
	for i, provider := range providers {
		r.stacks[i], err = stack.New(provider, stack.Limits{Network: r.transport})
		require.NoError(r.t, err)
		r.t.Cleanup(func() { _ = r.stacks[i].Close() })
	}
	r.openDoor(addr)
}

func (r *rig) openDoor(addr netip.Addr) {
	var err error
	r.door, err = anchortest.OpenDoor(r.stacks[1], netip.AddrPortFrom(addr, 0), stack.ListenConfig{Config: r.config},
		func(number byte) *anchor.Conn { return r.listening[number].Load() })
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = r.door.Close() })
}

func (r *rig) sockets() (sockets [2]anchor.Socket, link *anchortest.Link) {
	if r.tcpBuffer > 0 {
		link = anchortest.NewLink(anchortest.LinkConfig{Seed: r.seed, MinBuffer: r.tcpBuffer, MaxDelay: 50 * time.Microsecond})
		return [2]anchor.Socket{link.Ends[0], link.Ends[1]}, link
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(r.t, err)
	defer listener.Close()
	dialed, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	require.NoError(r.t, err)
	accepted, err := listener.AcceptTCP()
	require.NoError(r.t, err)
	for i, tcp := range []*net.TCPConn{dialed, accepted} {
		sockets[i], err = anchor.NewSocket(tcp)
		require.NoError(r.t, err)
	}
	return sockets, nil
}

func (r *rig) newEnd(socket anchor.Socket, keeper anchor.Keeper) *anchor.Handle {
	conn, err := anchor.New(anchor.Config{
		Socket: socket, Group: &r.group, Network: "tcp", Transport: r.transport, Local: r.transport == "shm", Keeper: keeper,
	})
	require.NoError(r.t, err)
	h := conn.HandOver()
	require.NoError(r.t, h.SetDeadline(time.Now().Add(testbed.Patience)))
	r.t.Cleanup(func() {
		conn.Reset()
		runtime.KeepAlive(h)
	})
	return h
}

func (r *rig) listen(socket anchor.Socket) (h *anchor.Handle, number byte) {
	h = r.newEnd(socket, nil)
	r.count++
	r.listening[r.count].Store(anchor.ConnOf(h))
	return h, r.count
}

// connect returns a connection that has a path, which neither direction has used.
func (r *rig) connect() *pair {
	sockets, link := r.sockets()
	p := &pair{link: link}
	p.ends[0], p.keeper.Delay = r.newEnd(sockets[0], &p.keeper), time.Millisecond
	p.ends[1], p.number = r.listen(sockets[1])
	p.keeper.Start(p.conn(0), func() {
		r.door.Join(r.stacks[0], stack.DialConfig{Config: r.config}, p.number, p.conn(0))
		p.joins.Add(1)
	})
	p.keeper.Replace()
	r.await("a path", func() bool { return p.conn(0).OnPath() && p.conn(1).OnPath() })
	return p
}

// replacePath ends a connection's path, and waits for the next.
func (r *rig) replacePath(p *pair) {
	if r.transport != "shm" {
		p.keeper.Replace()
		return
	}
	joins := p.joins.Load()
	require.True(r.t, r.breakLink())
	r.await("a join", func() bool { return p.joins.Load() > joins })
}

// moveToPath trades bytes until both directions are on the path, and returns how many went each way.
func (r *rig) moveToPath(p *pair) (sent int) {
	r.await("a move to the path", func() bool {
		sent++
		r.send(p, 0, []byte{1})
		r.send(p, 1, []byte{2})
		return p.conn(0).Stats().Carrier == r.transport && p.conn(1).Stats().Carrier == r.transport
	})
	return sent
}

// send has one end write data, which must fit in the buffers, and the other read it.
func (r *rig) send(p *pair, from int, data []byte) {
	r.write(p.ends[from], data)
	r.expect(p.ends[1-from], data)
}

func (r *rig) write(to io.Writer, data []byte) {
	n, err := to.Write(data)
	require.NoError(r.t, err)
	require.Equal(r.t, len(data), n)
}

func (r *rig) expect(from io.Reader, data []byte) {
	got := make([]byte, len(data))
	_, err := io.ReadFull(from, got)
	require.NoError(r.t, err)
	require.Equal(r.t, data, got)
}

func (r *rig) await(what string, reached func() bool) {
	for start := time.Now(); !reached(); time.Sleep(time.Millisecond) {
		require.Less(r.t, time.Since(start), testbed.Patience, "waiting for %s", what)
	}
}

// A rawPeer is a dialing end that the test plays by hand.
type rawPeer struct {
	socket anchor.Socket
	path   *stream.Stream
}

func (r *rig) connectRaw() (rawPeer, *anchor.Handle) {
	sockets, _ := r.sockets()
	return r.joinRaw(sockets[0], sockets[1])
}

func (r *rig) joinRaw(dialing, listening anchor.Socket) (rawPeer, *anchor.Handle) {
	r.t.Cleanup(func() { _ = dialing.Close() })
	h, number := r.listen(listening)
	path, err := r.door.Dial(r.stacks[0], stack.DialConfig{Config: r.config}, number)
	require.NoError(r.t, err)
	r.t.Cleanup(path.Reset)
	require.NoError(r.t, anchortest.Prove(path))
	path.Tie(func() {})
	r.await("a path", anchor.ConnOf(h).OnPath)
	return rawPeer{dialing, path}, h
}
