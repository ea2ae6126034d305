package negotiate

import (
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

// A watchedProvider calls its hooks ahead of a dial's two steps.
type (
	watchedProvider struct {
		ibv.Provider
		resolve, connect func()
	}
	watchedEndpoint struct {
		ibv.Endpoint
		connect func()
	}
)

func (p watchedProvider) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	p.resolve()
	e, err := p.Provider.Resolve(ctx, dst, opts)
	return watchedEndpoint{e, p.connect}, err
}

func (e watchedEndpoint) Connect(ctx context.Context, params ibv.ConnParams) ([]byte, error) {
	e.connect()
	return e.Endpoint.Connect(ctx, params)
}

// A silentCluster dials with the default timeouts, and counts its requests.
type silentCluster struct {
	mappedCluster
	requests *atomic.Int32
}

func newSilentCluster(t *testing.T, resolve func()) silentCluster {
	c := silentCluster{newMappedCluster(t), new(atomic.Int32)}
	c.client = newProcess(t, HostConfig{RDMA: watchedProvider{c.clientAdapter, resolve, func() { c.requests.Add(1) }}})
	c.client.firstAnswerWait, c.dial.NegotiationTimeout = brief, 0
	t.Cleanup(c.serverAdapter.Resume)
	return c
}

func (c silentCluster) openRequests() (n int) {
	c.client.rdmaHosts.mu.Lock()
	defer c.client.rdmaHosts.mu.Unlock()
	for _, q := range c.client.rdmaHosts.probes {
		n += q.requests
	}
	return n
}

func TestSilentHostIsAskedOnceForAllItsPorts(t *testing.T) {
	for name, timeout := range map[string]time.Duration{"by default": 0, "with a timeout": brief} {
		t.Run(name, func(t *testing.T) {
			c := newSilentCluster(t, func() {})
			c.dial.NegotiationTimeout = timeout
			first, second := c.server.listen(c.listen), c.server.listen(c.listen)
			c.serverAdapter.Pause()

			client := c.client.dial(first, c.dial)
			requireReason(t, client, ReasonUnanswered)
			requireExactStreams(t, client, accept(t, first))
			c.client.freezeMemory()

			// A closed port says nothing new about the host.
			_, err := c.client.Dial("tcp", closedPort(t), c.dial)
			require.ErrorIs(t, err, syscall.ECONNREFUSED)

			client = c.client.dial(second, c.dial)
			requireReason(t, client, ReasonUnanswered)
			assert.ErrorContains(t, FallbackOf(client), "remembered")
			assert.EqualValues(t, 1, c.requests.Load())
			assert.EqualValues(t, 2, c.client.Fallbacks()["unanswered"])
		})
	}
}

func TestDialsToASilentHostShareOneWaitAndLeaveOneRequest(t *testing.T) {
	c := newSilentCluster(t, func() {})
	ln := c.server.listen(c.listen)
	c.serverAdapter.Pause()
	var dials []func() (net.Conn, error)
	for range 8 {
		dials = append(dials, background(t, func() (net.Conn, error) { return c.client.Dial("tcp", ln.Addr().String(), c.dial) }))
	}
	for _, dialed := range dials {
		conn, err := dialed()
		requireReason(t, closing(t, conn, err), ReasonUnanswered)
		assert.Equal(t, firstAnswerWait, FallbackOf(conn).causes[1].waited)
	}
	require.Eventually(t, func() bool { return c.openRequests() <= 1 }, patience, time.Millisecond)

	host := destinationAt(RDMA, 0)
	first, leaveFirst := c.client.rdmaHosts.joinProbe(host, brief)
	defer leaveFirst()
	second, leaveSecond := c.client.rdmaHosts.joinProbe(host, time.Hour)
	defer leaveSecond()
	assert.Equal(t, first.giveUp, second.giveUp)
}

func TestOpenRequestLastsOnlyWhileTheHostIsInUse(t *testing.T) {
	hosts := &NewHost(HostConfig{}).rdmaHosts
	host := destinationAt(RDMA, 0)
	q, leave := hosts.joinProbe(host, brief)
	defer leave()
	connected := hosts.trackDial(host)
	require.True(t, hosts.stillUsed(q))
	conn := dialPlain(t, listenPlain(t))
	connected(conn.(*net.TCPConn))
	require.True(t, hosts.stillUsed(q))
	require.NoError(t, conn.Close())
	require.True(t, hosts.stillUsed(q), "a short connection gives the answer one more look")
	require.False(t, hosts.stillUsed(q))
}

func TestLateAnswerClearsTheMemory(t *testing.T) {
	c := newSilentCluster(t, func() {})
	ln := c.server.untimed().listen(c.listen)
	c.serverAdapter.Pause()
	requireReason(t, c.client.dial(ln, c.dial), ReasonUnanswered)
	accept(t, ln)
	c.client.freezeMemory()
	c.serverAdapter.Resume()
	require.Eventually(t, func() bool { return c.openRequests() == 0 }, patience, time.Millisecond)
	requireNoNegotiation(t, negotiator(ln))

	// From now on the host gets the full wait.
	c.serverAdapter.Pause()
	time.AfterFunc(2*brief, c.serverAdapter.Resume)
	requireTransport(t, RDMA, c.client.dial(ln, c.dial), accept(t, ln))
}

func TestStoppedServerDoesNotCostItsHostRDMA(t *testing.T) {
	c := newSilentCluster(t, func() {})
	stopped, running := c.server.listen(c.listen), c.server.listen(c.listen)
	patiently, briefly := c.dial, c.dial
	patiently.NegotiationTimeout, briefly.NegotiationTimeout = patience, brief
	requireTransport(t, RDMA, c.client.dial(running, patiently))
	c.serverAdapter.Pause()
	requireReason(t, c.client.dial(stopped, briefly), ReasonUnanswered)
	c.client.freezeMemory()
	assert.ErrorContains(t, FallbackOf(c.client.dial(stopped, briefly)), "remembered")

	c.client.dial(running, briefly)
	assert.EqualValues(t, 3, c.requests.Load())
}

func TestOwnSetUpIsNotCountedAsThePeersSilence(t *testing.T) {
	var c silentCluster
	c = newSilentCluster(t, func() { assert.Zero(t, c.openRequests(), "the wait has begun") })
	c.client.firstAnswerWait = patience
	ln := c.server.listen(c.listen)
	requireTransport(t, RDMA, c.client.dial(ln, c.dial))
}

func TestSetTimeoutOverrulesTheBriefWait(t *testing.T) {
	c := newSilentCluster(t, func() {})
	ln := c.server.listen(c.listen)
	c.serverAdapter.Pause()
	requireReason(t, c.client.dial(ln, c.dial), ReasonUnanswered)
	c.client.freezeMemory()

	c.dial.NegotiationTimeout = patience
	time.AfterFunc(3*brief, c.serverAdapter.Resume)
	requireTransport(t, RDMA, c.client.dial(ln, c.dial))
}

func TestNetworkTCPKeepsOffIWARP(t *testing.T) {
	adapter := ibvtest.NewFabric(t, ibvtest.Config{IWARP: true}).Host(serverFabricAddr)
	p, plain := newProcess(t, HostConfig{RDMA: adapter}), listenPlain(t)
	defer adapter.HoldTCPPort(addrPortOf(plain.Addr()).Port())()
	for _, ln := range []net.Listener{plain, p.listen(ListenConfig{})} {
		client, server := p.dial(ln, patient), accept(t, ln)
		require.ErrorIs(t, FallbackOf(client), ibv.ErrTCPPorts)
		assert.Equal(t, ReasonRestricted, FallbackOf(client).causes[1].reason)
		requireExactStreams(t, client, server)
		requireNothingQueued(t, ln)
	}
	assert.Zero(t, adapter.Counters().TCPDials)
	assert.Zero(t, adapter.Counters().TCPListens)

	ln, err := p.Listen("rdma", anyLoopbackPort, ListenConfig{})
	closing(t, ln, err)
	conn, err := p.Dial("rdma", ln.Addr().String(), patient)
	requireTransport(t, RDMA, closing(t, conn, err))
}
