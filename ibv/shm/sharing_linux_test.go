package shm

import (
	"context"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/ration"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func acceptedLinks(p *Provider) int {
	p.sites.mu.Lock()
	defer p.sites.mu.Unlock()
	return p.sites.links
}

func filedNames(p *Provider) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.names)
}

func remembersNothing(p *Provider) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sites.mu.Lock()
	defer p.sites.mu.Unlock()
	return len(p.links)+len(p.peers)+len(p.names)+len(p.inRendezvous)+len(p.sites.all)+p.sites.links == 0
}

// A port is a listener that accepts every request.
type port struct {
	ibv.Listener
	accepted <-chan *conn
}

func (o *office) open(p *Provider, addr netip.AddrPort) port {
	ln := must(p.Listen(addr, ibv.ListenOptions{}))
	return port{ln, o.serve(ln)}
}

// reach dials dst, which must lead to want, and returns both ends.
func (o *office) reach(p *Provider, dst netip.AddrPort, want port) (dialed, accepted *conn) {
	o.t.Helper()
	dialed, err := o.dial(p, anySource, dst)
	require.NoError(o.t, err)
	require.Len(o.t, want.accepted, 1)
	accepted = <-want.accepted
	require.Equal(o.t, dst, accepted.LocalAddr())
	require.Equal(o.t, dialed.LocalAddr(), accepted.RemoteAddr())
	return dialed, accepted
}

func TestHundredPortsCostOneLink(t *testing.T) {
	for label, server := range map[string]*Provider{"sparse": newProvider(), "committed": strictProvider()} {
		t.Run(label, func(t *testing.T) {
			o, client := newOffice(t), newProvider()
			server.rendezvousTick = hangGuard
			var ports []port
			for range 100 {
				ports = append(ports, o.open(server, anyLoopback))
			}
			var wg sync.WaitGroup
			for _, p := range ports {
				wg.Go(func() { must(o.dial(client, anySource, p.Addr())) })
			}
			wg.Wait()
			for _, p := range ports {
				require.Equal(t, p.Addr(), (<-p.accepted).LocalAddr())
				o.reach(client, p.Addr(), p)
			}
			assert.Len(t, o.sides, 2, "one device at each end")
			assert.Equal(t, 1, acceptedLinks(server))
			assert.Equal(t, len(ports), filedNames(client))
		})
	}
}

func TestPortOfASharedLinkPassesToAnother(t *testing.T) {
	for _, successor := range []string{"another process", "the same"} {
		t.Run(successor, func(t *testing.T) {
			o, client, server, next := newOffice(t), newProvider(), newProvider(), newProvider()
			if successor == "the same" {
				next = server
			}
			stays, leaves := o.open(server, anyLoopback), o.open(server, privateAddr())
			first, _ := o.reach(client, stays.Addr(), stays)
			o.reach(client, privateAddr(), leaves)
			require.NoError(t, leaves.Close())

			second, _ := o.reach(client, privateAddr(), o.open(next, privateAddr()))
			assert.Equal(t, next == server, first.Device() == second.Device())
			third, _ := o.reach(client, stays.Addr(), stays)
			assert.Same(t, first.Device(), third.Device())
		})
	}
}

func TestExactListenerFollowsAWildcardOfASharedLink(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	o, client, server := newOffice(t), newProvider(), newProvider()
	one, two := at("127.0.0.1", 2000), at("127.0.0.2", 2000)
	stays, wildcard := o.open(server, anyLoopback), o.open(server, at("::", 2000))
	o.reach(client, stays.Addr(), stays)
	o.reach(client, one, wildcard)
	require.NoError(t, wildcard.Close())

	ours, theirs := o.open(server, two), o.open(newProvider(), one)
	o.reach(client, two, ours)
	o.reach(client, one, theirs)
	_, err := o.dial(client, anySource, at("127.0.0.3", 2000))
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}

// Both are in this process, so their ids cannot tell them apart.
func TestSiteWithAnothersIdentityGetsNoneOfItsConnections(t *testing.T) {
	o, client, server, impostor := newOffice(t), newProvider(), newProvider(), newProvider()
	honest := []port{o.open(server, anyLoopback), o.open(server, anyLoopback)}
	copied := must(impostor.sites.enter(currentNamespace()))
	defer copied.leave()
	copied.identity = server.sites.all[0].identity
	for _, p := range honest {
		lure := o.open(impostor, anyLoopback)
		toImpostor, _ := o.reach(client, lure.Addr(), lure)
		toServer, _ := o.reach(client, p.Addr(), p)
		require.NotSame(t, toImpostor.Device(), toServer.Device())
	}
}

// stallMaker has a rendezvous of p take on the making of the link to server, and never finish.
func stallMaker(t *testing.T, p, server *Provider, process ibv.Process) peerKey {
	dialing, accepted := socketPair()
	t.Cleanup(accepted.close)
	key := peerKey{currentNamespace(), server.sites.all[0].identity, process}
	stalled := must(p.findPeer(&pendingRendezvous{socket: dialing, waiters: 1}, key, nil, false))
	stalled.name = newToken()
	t.Cleanup(stalled.link.releaseResources)
	return key
}

func TestWaitForAnothersLinkEnds(t *testing.T) {
	o, client, server := newOffice(t), newProvider(), newProvider()
	ln := o.open(server, anyLoopback)
	client.rendezvousTick = time.Millisecond

	t.Run("with a peer whose process is hidden", func(t *testing.T) {
		key := stallMaker(t, client, server, ibv.Process{})
		assert.False(t, client.awaitLink(new(pendingRendezvous), client.peers[key]))
	})
	t.Run("with the dial", func(t *testing.T) {
		stallMaker(t, client, server, ibv.Process{PID: os.Getpid(), UID: os.Geteuid()})
		leakcheck.Check(t)
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		_, err := client.Resolve(ctx, ln.Addr(), ibv.DialOptions{})
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

func TestLinkReachesOnlyListenersThatHaveJoinedIt(t *testing.T) {
	o, client, server := newOffice(t), newProvider(), newProvider()
	joined, other := o.open(server, anyLoopback), o.open(server, anyLoopback)
	c := o.equip(resolve(t, client, joined.Addr()))
	c.Endpoint.(*endpoint).target = other.Addr()
	_, err := c.Connect(bounded(t), c.params(endless))
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.Empty(t, other.accepted)
}

func TestListenerAnswersFewQuestions(t *testing.T) {
	p := newProvider()
	s, _, err := connect(listen(t, anyLoopback, ibv.ListenOptions{}).Addr())
	require.NoError(t, err)
	defer s.close()
	must(p.hear(s))
	for range maxQuestions {
		require.False(t, must(p.ask(s, newToken())))
	}
	_, err = p.ask(s, newToken())
	require.Error(t, err)
}

func TestNamespacesShareNoLink(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	check := func(t *testing.T) {
		o, client, server := newOffice(t), newProvider(), newProvider()
		here, there := func(call func()) { call() }, otherNetwork(t)
		for number := uint16(2000); number < 2003; number++ {
			for _, in := range []func(func()){here, there} {
				var p port
				in(func() {
					p = o.open(server, at("127.0.0.1", number))
					must(o.dial(client, anySource, p.Addr()))
				})
				require.Len(t, p.accepted, 1)
			}
		}
		require.Equal(t, 2, acceptedLinks(server))
	}
	t.Run("with proc", check)
	require.NoError(t, unix.Mount("", "/proc", "tmpfs", 0, ""))
	defer func() { require.NoError(t, unix.Unmount("/proc", 0)) }()
	t.Run("without", check)
}

func TestLinkLastsAsLongAsAListenerOrAConnection(t *testing.T) {
	leakcheck.Check(t)
	client, server := newProvider(), newProvider()
	first, second := listenWith(t, server), listenWith(t, server)
	r := newRigWith(t, client, first)
	a, b := r.connect(endless)
	r.listener = second
	r.connect(endless)
	require.NoError(t, first.Close())
	require.NoError(t, second.Close())

	r.server.post(1, 1)
	r.dialer.send(a, 0, 0, []byte("still here"))
	require.Equal(t, b.qp.Num(), r.server.await(t, 1)[0].QP)
	r.listener = listenWith(t, server)
	r.carries()
	require.Equal(t, 1, acceptedLinks(server))

	// The dialer keeps its end.
	require.NoError(t, r.listener.Close())
	for i := 1; i < len(r.conns); i += 2 {
		r.conns[i].close()
	}
	r.server.close()
	r.server = nil
	receiveFrom(t, r.dialer.removed)
	eventually(t, func() bool { return remembersNothing(client) && remembersNothing(server) })
}

func TestNamesOfClosedListenersAreDropped(t *testing.T) {
	o, client, server := newOffice(t), newProvider(), newProvider()
	for range 20 {
		p := o.open(server, anyLoopback)
		o.reach(client, p.Addr(), p)
		require.NoError(t, p.Close())
		require.Equal(t, 1, filedNames(client))
	}
	require.Equal(t, 1, acceptedLinks(server))
}

func TestNamesOfALinkAreBounded(t *testing.T) {
	r := newRig(t)
	r.carries()
	p := r.provider
	p.mu.Lock()
	defer p.mu.Unlock()
	for number := range uint16(maxNames + 10) {
		p.file(place{name: name{port: number}}, meeting{peer: p.links[r.dialer.link]})
		require.LessOrEqual(t, len(p.names), maxNames)
	}
}

func TestDialsRaceWithListenersThatComeAndGo(t *testing.T) {
	leakcheck.Check(t)
	o, client, servers := newOffice(t), newProvider(), []*Provider{newProvider(), newProvider()}
	var wg sync.WaitGroup
	for worker := range uint16(8) {
		addr := netip.AddrPortFrom(privateAddr().Addr(), 3000+worker)
		wg.Go(func() {
			for round := range 25 {
				p := o.open(servers[round%2], addr)
				_, err := o.dial(client, anySource, addr)
				assert.NoError(t, err)
				assert.Len(t, p.accepted, 1)
				assert.NoError(t, p.Close())
			}
		})
	}
	wg.Wait()
	assert.Len(t, o.sides, 2*len(servers))
}

func TestListenerCostsOneDescriptor(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	descriptors := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	o, p := newOffice(t), newProvider()
	idle := descriptors()
	ports := []port{o.open(p, anyLoopback)}
	assert.Equal(t, 3, descriptors()-idle, "with the spare and the routes")
	for ip, cost := range map[string]int{"::": 1, "0.0.0.0": 1, "127.0.0.1": 1, "::1": 1, "127.0.0.2": 2} {
		open, charged := descriptors(), ration.Descriptors.Used()
		ports = append(ports, o.open(p, at(ip, 0)))
		assert.Equal(t, cost, descriptors()-open, ip)
		assert.EqualValues(t, cost, ration.Descriptors.Used()-charged, ip)
	}
	for _, p := range ports {
		require.NoError(t, p.Close())
	}
	assert.Equal(t, idle, descriptors())
	assert.Zero(t, ration.Descriptors.Used())
}

func TestRivalsThatRaceNeverBothListen(t *testing.T) {
	if !inOwnNetwork(t) {
		return
	}
	for _, ips := range [][]string{{"::", "0.0.0.0"}, {"::", "::1"}, {"0.0.0.0", "127.0.0.1"}, {"::", "127.0.0.2"}} {
		for range 100 {
			var bound [2]*binding
			var wg sync.WaitGroup
			for i, ip := range ips {
				wg.Go(func() { bound[i], _ = bind(listenerName(at(ip, 2000), false)) })
			}
			wg.Wait()
			require.Contains(t, bound, (*binding)(nil), ips)
			for _, b := range bound {
				if b != nil {
					b.close()
				}
			}
		}
	}
}
