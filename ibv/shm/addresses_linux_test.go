package shm

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

// An office dials and accepts with no traffic, on as many links as it meets.
type office struct {
	t  *testing.T
	mu sync.Mutex
	// sides and conns are closed with the test.
	sides map[ibv.Device]*side
	conns []*conn
}

func newOffice(t *testing.T) *office {
	o := &office{t: t, sides: map[ibv.Device]*side{}}
	t.Cleanup(func() {
		for _, c := range o.conns {
			c.close()
		}
		for _, s := range o.sides {
			s.close()
		}
	})
	return o
}

func (o *office) equip(e ibv.Endpoint) *conn {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.sides[e.Device()] == nil {
		o.sides[e.Device()] = newSide(e.Device())
	}
	c := o.sides[e.Device()].newConn(e)
	o.conns = append(o.conns, c)
	return c
}

// serve accepts every request, and reports it before the dialer hears.
func (o *office) serve(ln ibv.Listener) <-chan *conn {
	accepted, done := make(chan *conn, 1<<16), make(chan struct{})
	o.t.Cleanup(func() { _ = ln.Close(); <-done })
	go func() {
		defer close(done)
		for e, err := ln.Accept(); err == nil; e, err = ln.Accept() {
			c := o.equip(e)
			accepted <- c
			_ = e.Accept(c.params(endless))
		}
	}()
	return accepted
}

func (o *office) dial(p *Provider, source, dst netip.AddrPort) (*conn, error) {
	e, err := p.Resolve(o.t.Context(), dst, ibv.DialOptions{Source: source})
	if err != nil {
		return nil, err
	}
	c := o.equip(e)
	if _, err = c.Connect(o.t.Context(), c.params(endless)); err != nil {
		c.close()
	}
	return c, err
}

var anySource netip.AddrPort

func dialTCP(source, dst netip.AddrPort) (net.Conn, error) {
	return (&net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(source)}).Dial("tcp", dst.String())
}

func errnoOf(err error) syscall.Errno {
	errno, _ := errors.AsType[syscall.Errno](err)
	return errno
}

// Both get the one ephemeral port, so whole addresses can be compared.
func TestAddressesAreThoseOfTCP(t *testing.T) {
	if !inOwnNetwork(t, "192.0.2.1", "2001:db8::1", "fe80::1") {
		return
	}
	setSysctl("ip_local_port_range", "40000 40001")
	setSysctl("ip_local_reserved_ports", "40000")
	for i, c := range []struct{ listen, dial, source string }{
		{"::", "127.0.0.1", ""}, {"::", "127.0.0.2", ""}, {"127.9.9.9", "127.9.9.9", ""},
		{"::", "192.0.2.1", ""}, {"0.0.0.0", "192.0.2.7", ""}, {"::", "::ffff:127.0.0.2", ""},
		{"::", "::1", ""}, {"::1%lo", "::1%lo", ""}, {"::", "2001:db8::1", ""},
		{"::", "fe80::1%lo", ""}, {"fe80::1%1", "fe80::1%1", ""}, {"::", "fe80::1", ""}, {"::", "fe80::1%none", ""},
		{"::", "fe80::1", "fe80::1%lo"}, {"::", "::1", "fe80::1"}, {"fe80::1", "::1", ""},
		{"::", "127.0.0.2", "127.0.0.3"}, {"::", "127.0.0.2", "0.0.0.0"}, {"::", "0.0.0.0", ""}, {"::", "0.0.0.0", "127.0.0.3"},
		{"::", "127.0.0.1", "198.51.100.1"},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			port, source := uint16(2000+i), anySource
			if c.source != "" {
				source = at(c.source, 0)
			}
			describe := func(addrs ...fmt.Stringer) string { return fmt.Sprint(addrs) }
			overTCP := func() (string, error) {
				network := map[bool]string{false: "tcp", true: "tcp4"}[c.listen == "0.0.0.0"]
				var plain net.ListenConfig
				plain.SetMultipathTCP(false) // its listeners lose their zone
				ln, err := plain.Listen(t.Context(), network, at(c.listen, port).String())
				if err != nil {
					return "", err
				}
				defer ln.Close()
				client, err := dialTCP(source, at(c.dial, port))
				if err != nil {
					return "", err
				}
				server := must(ln.Accept())
				defer server.Close()
				defer client.Close()
				must(0, client.(*net.TCPConn).SetLinger(0))
				return describe(ln.Addr(), client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr()), nil
			}
			overSHM := func() (string, error) {
				ln, err := newProvider().Listen(at(c.listen, port), ibv.ListenOptions{})
				if err != nil {
					return "", err
				}
				o := newOffice(t)
				accepted := o.serve(ln)
				client, err := o.dial(newProvider(), source, at(c.dial, port))
				if err != nil {
					return "", err
				}
				server := <-accepted
				return describe(ln.Addr(), client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr()), nil
			}
			want, wantErr := overTCP()
			got, err := overSHM()
			t.Log(want, wantErr)
			assert.Equal(t, want, got)
			assert.Equal(t, errnoOf(wantErr), errnoOf(err), "TCP: %v, shm: %v", wantErr, err)
		})
	}
}

func TestPickedListenerPortsAreThoseOfTCP(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	setSysctl("ip_local_port_range", "50060 50069")
	setSysctl("ip_local_reserved_ports", "50061,50063-50065")
	var want, got []string
	for range 6 {
		ln := must(net.Listen("tcp", anyLoopback.String()))
		defer ln.Close()
		want, got = append(want, ln.Addr().String()), append(got, listen(t, anyLoopback, ibv.ListenOptions{}).Addr().String())
	}
	assert.ElementsMatch(t, want, got)
	_, wantErr := net.Listen("tcp", anyLoopback.String())
	_, err := newProvider().Listen(anyLoopback, ibv.ListenOptions{})
	require.ErrorIs(t, err, errnoOf(wantErr))
}

func TestSourcePortInUseIsRefusedAsByTCP(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	o, p, first, second := newOffice(t), newProvider(), at("127.0.0.1", 2000), at("127.0.0.1", 2001)
	for _, addr := range []netip.AddrPort{first, second} {
		defer must(net.Listen("tcp", addr.String())).Close()
		o.serve(listen(t, addr, ibv.ListenOptions{}))
	}
	held := at("127.0.0.1", 3000)
	var holder *conn
	for _, c := range []struct {
		from        *Provider
		source, dst netip.AddrPort
		want        syscall.Errno
	}{
		{p, held, first, 0},
		{p, held, first, syscall.EADDRINUSE},
		{p, held, second, syscall.EADDRINUSE},
		{p, at("0.0.0.0", held.Port()), second, syscall.EADDRINUSE},
		{newProvider(), held, first, syscall.EADDRINUSE},
		{p, second, first, syscall.EADDRINUSE},
		{p, at("0.0.0.0", first.Port()), first, syscall.EADDRINUSE},
		{p, at("127.0.0.2", held.Port()), first, 0},
	} {
		tcp, wantErr := dialTCP(c.source, c.dst)
		require.Equal(t, c.want, errnoOf(wantErr))
		got, err := o.dial(c.from, c.source, c.dst)
		require.Equal(t, c.want, errnoOf(err), "from %v to %v: %v", c.source, c.dst, err)
		if err == nil {
			defer tcp.Close()
			require.Equal(t, c.source, got.LocalAddr())
		}
		if holder == nil {
			holder = got
		}
	}
	// The port is free at once, though the acceptor has not closed its end.
	holder.close()
	must(o.dial(p, held, first))
}

// Each provider stands for a process. Together they use up the ephemeral ports.
func TestNoTwoConnectionsShareAPair(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	const processes, each, first, last = 40, 10, 40000, 40299
	setSysctl("ip_local_port_range", fmt.Sprint(first, last))
	o, ln := newOffice(t), listen(t, at("127.0.0.1", first+7), ibv.ListenOptions{})
	accepted, dialed := o.serve(ln), make(chan *conn, processes*each)
	var wg sync.WaitGroup
	for range processes {
		p := newProvider()
		for range each {
			wg.Go(func() { dialed <- must(o.dial(p, anySource, ln.Addr())) })
		}
	}
	wg.Wait()

	atDialers, atListener, ephemeral := map[netip.AddrPort]bool{}, map[netip.AddrPort]bool{}, 0
	for range processes * each {
		source := (<-dialed).LocalAddr()
		atDialers[source], atListener[(<-accepted).RemoteAddr()] = true, true
		if source.Port() >= first && source.Port() <= last {
			ephemeral++
		}
	}
	assert.Len(t, atListener, processes*each)
	assert.Equal(t, atListener, atDialers)
	assert.NotContains(t, atDialers, ln.Addr())
	assert.Equal(t, last-first, ephemeral, "other ports come only after these")
}

// A program may hold a connection long after its peer has closed and the endpoint
// is gone, and file it under its addresses.
func TestPairIsNotUsedAgainSoon(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	const ports = 200
	setSysctl("ip_local_port_range", fmt.Sprint(40000, 40000+ports-1))
	o, ln := newOffice(t), listen(t, at("127.0.0.1", 2000), ibv.ListenOptions{})
	accepted, processes, seen := o.serve(ln), []*Provider{newProvider(), newProvider()}, map[netip.AddrPort]bool{}
	for i := range ports + 10 {
		client, server := must(o.dial(processes[i%2], anySource, ln.Addr())), <-accepted
		require.Equal(t, client.LocalAddr(), server.RemoteAddr())
		seen[client.LocalAddr()] = true
		require.Len(t, seen, min(i+1, ports), "ports come again only when the range has no other")
		client.close()
		server.close()
	}
}

func TestPortRestsForAWhileOnly(t *testing.T) {
	var table portTable
	r, ephemeral := route{target: at("127.0.0.1", 2000)}, &ephemeralPorts{span: defaultEphemeral}
	use := func(wish uint16) uint16 {
		var l lease
		port, _ := table.choose(&l, r, wish, ephemeral)
		table.release(&l)
		return port
	}
	const wish = 3000
	require.EqualValues(t, wish, use(wish))
	rested := 0
	for rested < 3*timeWaitReleases && use(wish) != wish {
		rested++
	}
	require.GreaterOrEqual(t, rested, timeWaitReleases)
	require.Less(t, rested, 2*timeWaitReleases)
}

// A dialer that does not read the accept's port must agree with the listener.
func TestProposalStandsUnlessTheDialerFollows(t *testing.T) {
	r := newRig(t)
	r.connect(endless)
	for id := range uint32(2) {
		request := controlMessage{id: 100 + id, kind: controlRequest, sourcePort: 999, source: anyLoopback.Addr().As16(), target: anyLoopback.Addr().As16()}
		request.targetPort = r.listener.Addr().Port()
		r.dialer.mu.Lock()
		r.dialer.sendControl(&request)
		r.dialer.mu.Unlock()
		e := must(r.listener.Accept())
		assert.EqualValues(t, 999, e.RemoteAddr().Port())
		require.NoError(t, e.Close())
	}
}

func TestSourcePortsRunOutAndComeBack(t *testing.T) {
	var table portTable
	r, ephemeral := route{target: at("127.0.0.1", 40000)}, &ephemeralPorts{span: span{65500, 1 << 16}}
	leases, seen := make([]lease, unprivileged.end-unprivileged.start-1), map[uint16]bool{}
	for i := range leases {
		port, ok := table.choose(&leases[i], r, 0, ephemeral)
		require.True(t, ok && !seen[port] && port != r.target.Port() && port >= 1024)
		seen[port] = true
	}
	require.Greater(t, len(leases), maxEndpoints)
	_, ok := table.choose(new(lease), r, 2000, ephemeral)
	require.False(t, ok)
	for i := range leases {
		table.release(&leases[i])
	}
	require.Empty(t, table.routes)
}

func TestDialReachesTheListenerOfItsThreadsNamespace(t *testing.T) {
	if !inOwnNetwork(t, "192.0.2.1") {
		return
	}
	check := func(t *testing.T) {
		o, p, there := newOffice(t), newProvider(), otherNetwork(t, "198.51.100.1")
		here := func(call func()) { call() }
		listenIn := func(in func(func())) (accepted <-chan *conn) {
			in(func() { accepted = o.serve(must(p.Listen(at("::", 2000), ibv.ListenOptions{}))) })
			return accepted
		}
		dialIn := func(in func(func()), ip string) (c *conn, err error) {
			in(func() { c, err = o.dial(p, anySource, at(ip, 2000)) })
			return c, err
		}
		acceptedHere := listenIn(here)
		first := must(dialIn(here, "127.0.0.1"))
		require.Same(t, first.Device(), must(dialIn(here, "192.0.2.1")).Device())
		_, err := dialIn(there, "127.0.0.1")
		require.ErrorIs(t, err, syscall.ECONNREFUSED)

		acceptedThere := listenIn(there)
		must(dialIn(there, "127.0.0.1"))
		must(dialIn(there, "198.51.100.1"))
		must(dialIn(here, "127.0.0.1"))
		require.Len(t, acceptedHere, 3)
		require.Len(t, acceptedThere, 2)

		_, err = dialIn(there, "192.0.2.1")
		require.ErrorIs(t, err, ibv.ErrNoRoute)
		_, err = dialIn(here, "198.51.100.1")
		require.ErrorIs(t, err, ibv.ErrNoRoute)
	}
	t.Run("with proc", check)
	require.NoError(t, unix.Mount("", "/proc", "tmpfs", 0, ""))
	defer func() { require.NoError(t, unix.Unmount("/proc", 0)) }()
	require.Equal(t, unknownNamespace, currentNamespace())
	t.Run("without", check)
}

func TestDialDoesNotJoinTheRendezvousOfAnotherNamespace(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	p, addr := newProvider(), at("127.0.0.1", 2000)
	silent, result := must(bind(listenerName(addr, false))), make(chan error)
	go func() {
		_, err := p.Resolve(t.Context(), addr, ibv.DialOptions{})
		result <- err
	}()
	waiting := must(silent.socket.accept())

	var err error
	otherNetwork(t)(func() { _, err = p.Resolve(bounded(t), addr, ibv.DialOptions{}) })
	require.ErrorIs(t, err, unix.ECONNREFUSED)
	silent.close()
	waiting.close()
	require.ErrorIs(t, <-result, unix.ECONNREFUSED)
}
