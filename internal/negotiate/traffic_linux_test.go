package negotiate

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/rsock"
)

// An echo is a connection whose server sends everything back.
type echo struct {
	t              *testing.T
	client, server net.Conn
	ended          func() (int64, error)
}

func (p process) dialEcho(ln net.Listener, cfg DialConfig) echo {
	p.t.Helper()
	client, server := p.connect(ln, cfg)
	return echo{p.t, client, server, background(p.t, func() (int64, error) {
		return io.Copy(struct{ io.Writer }{server}, struct{ io.Reader }{server})
	})}
}

// exchange requires that random bytes come back exactly, in each kind of send.
func (e echo) exchange() {
	e.t.Helper()
	require.NoError(e.t, e.client.SetDeadline(time.Now().Add(patience)))
	for _, size := range []int{1, 100, 20000} {
		sent, got := make([]byte, size), make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{byte(rand.Int()), byte(rand.Int())}).Read(sent)
		require.NoError(e.t, send(e.client, sent...))
		_, err := io.ReadFull(e.client, got)
		require.NoError(e.t, err)
		require.True(e.t, bytes.Equal(sent, got), "%d bytes came back changed", size)
	}
}

// finish requires that both streams end where they should.
func (e echo) finish() {
	e.t.Helper()
	e.exchange()
	require.NoError(e.t, e.client.(TCPMethods).CloseWrite())
	_, err := e.ended()
	require.NoError(e.t, err)
	require.NoError(e.t, e.server.Close())
	requireStream(e.t, e.client, "")
	require.NoError(e.t, e.client.Close())
}

func statsOf(conn net.Conn) rsock.ConnStats {
	stats, _ := StatsOf(conn)
	return stats
}

// until keeps up traffic until done.
func (e echo) until(done func() bool) {
	e.t.Helper()
	deadline := time.Now().Add(patience / 2)
	for e.exchange(); !done(); e.exchange() {
		require.True(e.t, time.Now().Before(deadline), "client: %v; server: %v", FallbackOf(e.client), FallbackOf(e.server))
		time.Sleep(2 * time.Millisecond)
	}
}

// awaitCarrier keeps up traffic until one exchange has gone wholly by transport.
func (e echo) awaitCarrier(transport Transport) {
	e.t.Helper()
	var byTCP uint64
	e.until(func() bool {
		client, server, before := statsOf(e.client), statsOf(e.server), byTCP
		byTCP = client.TCPBytesReceived + server.TCPBytesReceived
		return client.Carrier == transport.String() && server.Carrier == transport.String() && (transport == TCP || byTCP == before)
	})
}

// breakPaths fails every path of p, and waits until they have ended.
func (p process) breakPaths(transport Transport) {
	paths := p.stack(transport).Streams()
	if transport == SHM {
		require.Positive(p.t, breakLinks(p.t))
	}
	for _, path := range paths {
		if transport == RDMA {
			path.Drop()
		}
		select {
		case <-path.Released(): // one that is still joining has no Status
		case <-time.After(patience):
			p.t.Fatal("a path has not ended")
		}
	}
}

// A cluster has hosts whose TCP is on loopback, and whose adapters are simulated.
// Host n has the address n on each of its rails.
type cluster struct {
	t      *testing.T
	fabric *ibvtest.Fabric
	hosts  byte
	// limit is each process's budget of locked memory.
	limit int64
}

// A node is a process on a host of its own.
type node struct {
	process
	adapter *ibvtest.Host
	addrs   []netip.Addr
}

func newCluster(t *testing.T, cfg ibvtest.Config) *cluster {
	if cfg.RetryTimeout == 0 {
		cfg.RetryTimeout = 2 * patience
	}
	return &cluster{t: t, fabric: ibvtest.NewFabric(t, cfg), limit: cfg.Memlock - cfg.Memlock/32}
}

func (c *cluster) node(rails int) node {
	c.hosts++
	addrs := []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, c.hosts})}
	for rail := range byte(rails - 1) {
		addrs = append(addrs, netip.AddrFrom4([4]byte{198, 51, 100, 32*rail + c.hosts}))
	}
	n := node{adapter: c.fabric.Host(addrs...), addrs: addrs}
	n.process = newProcess(c.t, HostConfig{RDMA: n.adapter, Stack: rsock.StackConfig{MemoryLimit: c.limit}})
	n.firstAnswerWait = patience
	return n
}

// between maps a client's and a server's TCP addresses to their first rail.
func between(client, server node) Options {
	return Options{FabricAddr: func(host netip.Addr) netip.Addr {
		if host.String() == serverHost {
			return server.addrs[0]
		}
		return client.addrs[0]
	}}
}

// A link is a client's way to a listener.
type link struct {
	client, server node
	ln             net.Listener
	cfg            DialConfig
}

func newLink(client, server node) link {
	options := between(client, server)
	return link{client, server, server.listen(ListenConfig{Options: options}), DialConfig{Options: options, NegotiationTimeout: patience}}
}

func (l link) dial() echo { return l.client.dialEcho(l.ln, l.cfg) }

// ends names the two nodes, for a test that tries each.
func (l link) ends() map[string]node { return map[string]node{"client": l.client, "server": l.server} }

var eitherEnd = []string{"client", "server"}
