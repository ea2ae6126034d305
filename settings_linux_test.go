package rnet_test

import (
	"context"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/negotiate"
	"github.com/rsock-go/rnet/rsock"
)

// inFreshProcess runs a top-level test again with the variables set, since the
// library reads them once. It reports whether this is that run.
func inFreshProcess(t *testing.T, variables ...string) bool {
	const marker = "RNET_TEST_FRESH_PROCESS"
	skipOnRealDevice(t)
	if os.Getenv(marker) != "" {
		return true
	}
	self, err := os.Executable()
	require.NoError(t, err)
	child := exec.CommandContext(t.Context(), self, "-test.v", "-test.timeout="+patience.String(), "-test.run=^"+t.Name()+"$")
	child.Env = append(append(child.Environ(), marker+"=1", "GORACE=atexit_sleep_ms=0"), variables...)
	out, err := child.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	return false
}

func requireWorks(t *testing.T, network string, want rnet.Transport, allowed ...rnet.Transport) {
	t.Helper()
	ln := listen(t, rnet.ListenConfig{Transports: allowed}, network, "127.0.0.1:0")
	client, server := connect(t, rnet.Dialer{Transports: allowed}, network, ln.Addr().String(), ln)
	requireTransport(t, want, client, server)
}

func requireBlames(t *testing.T, network, variable string) {
	t.Helper()
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	closing(t, plain, err)
	_, err = rnet.Dial(network, plain.Addr().String())
	require.ErrorContains(t, err, variable+`: "?"`)
	_, err = rnet.Listen(network, "127.0.0.1:0")
	require.ErrorContains(t, err, variable+`: "?"`)
}

func TestVariablesAsPeopleTypeThem(t *testing.T) {
	if inFreshProcess(t, `RNET_TRANSPORTS="SHM, rdma, tcp,"`, "RNET_MEMORY_LIMIT=512M\r", "RNET_UNREAD_LIMIT=1.5 gb", "RNET_SHM_USERS=root, 1001,") {
		requireWorks(t, "tcp", rnet.SHM)
	}
}

func TestOffSwitchAlwaysWorks(t *testing.T) {
	if !inFreshProcess(t, "RNET_TRANSPORTS=?", "RNET_MEMORY_LIMIT=?", "RNET_UNREAD_LIMIT=?", "RNET_SHM_USERS=?") {
		return
	}
	assert.Contains(t, rnet.ReadStats().Fallbacks, "failed")
	requireBlames(t, "tcp", "RNET_TRANSPORTS")
	requireWorks(t, "tcp", rnet.TCP, rnet.TCP)
	t.Setenv("RNET_TRANSPORTS", "tcp")
	requireWorks(t, "tcp", rnet.TCP)
	assert.Positive(t, rnet.ReadStats().Fallbacks["restricted"])
}

func TestMemoryLimitMattersOnlyToRDMA(t *testing.T) {
	if inFreshProcess(t, "RNET_MEMORY_LIMIT=?") {
		requireWorks(t, "shm", rnet.SHM)
		requireWorks(t, "tcp", rnet.SHM, rnet.SHM, rnet.TCP)
		requireBlames(t, "rdma", "RNET_MEMORY_LIMIT")
		requireBlames(t, "tcp", "RNET_MEMORY_LIMIT")
	}
}

func TestUsersMatterOnlyToSHM(t *testing.T) {
	if inFreshProcess(t, "RNET_SHM_USERS=?") {
		requireBlames(t, "shm", "RNET_SHM_USERS")
		requireBlames(t, "tcp", "RNET_SHM_USERS")
		listen(t, rnet.ListenConfig{Transports: []rnet.Transport{rnet.RDMA, rnet.TCP}}, "tcp", "127.0.0.1:0")
	}
}

func TestUnreadLimitNarrowsWindows(t *testing.T) {
	if !inFreshProcess(t, "RNET_UNREAD_LIMIT=64K") {
		return
	}
	ln := listen(t, rnet.ListenConfig{}, "shm", "127.0.0.1:0")
	// Enough that unread bytes leave the receive buffers for ordinary memory.
	var clients, servers [320]net.Conn
	for i := range clients {
		clients[i], servers[i] = connect(t, rnet.Dialer{}, "shm", ln.Addr().String(), ln)
	}
	message := make([]byte, 200<<10)
	for _, client := range clients {
		_, err := client.Write(message)
		require.NoError(t, err)
	}
	_, err := io.ReadFull(servers[len(servers)-1], message)
	require.NoError(t, err)
	stats, _ := rnet.StatsOf(servers[0])
	assert.Equal(t, 16<<10, stats.RecvWindow)
}

// A pathRecorder notes the paths that a provider is asked for.
type pathRecorder struct {
	ibv.Provider
	dialed, listened ibv.Path
}

func (p *pathRecorder) Listen(addr netip.AddrPort, opts ibv.ListenOptions) (ibv.Listener, error) {
	p.listened = opts.Path
	return p.Provider.Listen(addr, opts)
}

func (p *pathRecorder) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	p.dialed = opts.Path
	return p.Provider.Resolve(ctx, dst, opts)
}

// onAdapter returns a host on which network rdma is the simulated provider.
func onAdapter(t *testing.T, provider ibv.Provider) *negotiate.Host {
	host := negotiate.NewHost(negotiate.HostConfig{RDMA: provider, Stack: rsock.StackConfig{MemoryLimit: 8 << 20}})
	return closing(t, host, nil)
}

var simulatedServer = netip.MustParseAddrPort("192.0.2.1:7000")

func TestAckTimeoutReachesTheAdapter(t *testing.T) {
	adapter := &pathRecorder{Provider: ibvtest.NewFabric(t, ibvtest.Config{RetryTimeout: patience}).Host(simulatedServer.Addr())}
	host := onAdapter(t, adapter)
	ln, err := rnet.ListenOn(host, rnet.ListenConfig{AckTimeout: 70 * time.Millisecond}, "rdma", simulatedServer.String())
	closing(t, ln, err)
	conn, err := rnet.DialOn(host, rnet.Dialer{AckTimeout: 30 * time.Millisecond}, "rdma", simulatedServer.String())
	closing(t, conn, err)
	assert.Equal(t, 70*time.Millisecond, adapter.listened.AckTimeout)
	assert.Equal(t, 30*time.Millisecond, adapter.dialed.AckTimeout)
}

func TestHandshakeTimeoutFreesTheBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fabric := ibvtest.NewFabric(t, ibvtest.Config{RetryTimeout: time.Hour})
		stalled := fabric.Host(simulatedServer.Addr().Next())
		server := onAdapter(t, fabric.Host(simulatedServer.Addr()))
		lc := rnet.ListenConfig{Backlog: 1, HandshakeTimeout: 3 * time.Second, SpinTime: -1}
		ln, err := rnet.ListenOn(server, lc, "rdma", simulatedServer.String())
		closing(t, ln, err)
		dial := func(host *negotiate.Host) error {
			conn, err := rnet.DialOn(host, rnet.Dialer{SpinTime: -1}, "rdma", simulatedServer.String())
			if err == nil {
				_ = conn.Close()
			}
			return err
		}

		stalled.Pause()
		client, ended := onAdapter(t, stalled), make(chan struct{})
		go func() { _ = dial(client); close(ended) }()
		time.Sleep(2 * time.Second)
		assert.ErrorIs(t, dial(server), syscall.ECONNREFUSED)
		time.Sleep(2 * time.Second)
		assert.NoError(t, dial(server))
		stalled.Resume()
		<-ended
	})
}
