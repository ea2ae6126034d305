package main

import (
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// site waits for a proxy to serve its metrics.
func (p *process) site() string { return p.stderr.await(p.t, `metrics=(http://\S+)/metrics`) }

func get(t require.TestingT, url string) string {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: hangGuard}
	response, err := client.Get(url)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, response.StatusCode, string(body))
	return string(body)
}

func (p *process) awaitSeries(lines ...string) {
	p.t.Helper()
	url := p.site() + "/metrics"
	require.EventuallyWithT(p.t, func(t *assert.CollectT) {
		assert.Subset(t, strings.Split(get(t, url), "\n"), lines)
	}, hangGuard, 20*time.Millisecond)
}

func TestProxyServesMetricsAndThePage(t *testing.T) {
	backend := listenTCP(t)
	far := rnetCommand(t, "proxy", "shm://"+anyPort, backend.Addr().String()).start()
	near := rnetCommand(t, "proxy", "-v", "-metrics", "0", "-max-conns", "1", anyPort, far.address()).start()
	assert.Contains(t, near.site(), "//127.0.0.1:")

	// This relay begins and ends between two scrapes.
	client, server := connectThrough(t, near.address(), backend)
	send(t, client, "question")
	require.NoError(t, client.Close())
	assert.Equal(t, "question", receiveAll(t, server))
	require.NoError(t, server.Close())
	near.stderr.await(t, "msg=closed")
	near.awaitSeries(
		"rnet_proxy_relays 0", "rnet_unmeasured_connections_total 0",
		`rnet_transport_bytes_total{direction="receive",transport="tcp"} 8`, `rnet_transport_bytes_total{direction="send",transport="tcp"} 1`,
		`rnet_transport_bytes_total{direction="send",transport="shm"} 8`, `rnet_transport_bytes_total{direction="receive",transport="shm"} 1`,
	)

	client, _ = connectThrough(t, near.address(), backend)
	requireTurnedAway(t, near.address())
	near.awaitSeries(
		"rnet_proxy_relays 1", "rnet_proxy_relays_limit 1", "rnet_proxy_relays_total 2", "rnet_proxy_refused_total 1", "rnet_proxy_draining 0",
		`rnet_transport_connections{transport="tcp"} 1`, `rnet_transport_connections{transport="shm"} 1`,
	)
	page := get(t, near.site())
	assert.Contains(t, page, "50.0%")
	assert.Contains(t, page, "<td>"+strconv.Itoa(far.Process.Pid)+" / ")

	far.signal(syscall.SIGINT).exits(0)
	requireReset(t, client)
	near.awaitSeries("rnet_proxy_relays 0", "rnet_proxy_failed_dials_total 0")
	requireTurnedAway(t, near.address())
	near.awaitSeries("rnet_proxy_failed_dials_total 1")
}

func TestProxyFailsIfTheMetricsPortIsTaken(t *testing.T) {
	taken := listenTCP(t).Addr().String()
	events := rnetCommand(t, "proxy", "-metrics", taken, anyPort, taken).exits(exitFailure).stderr.String()
	assert.Equal(t, "rnet proxy: -metrics: listen tcp "+taken+": bind: address already in use\n", events)
}

func TestMetricsAddressAsTyped(t *testing.T) {
	for typed, want := range map[string]string{
		"9090": "127.0.0.1:9090", " :9090 ": ":9090", "localhost:9090": "localhost:9090", "[::1]:9090": "[::1]:9090",
		"tcp4://:9090": "tcp4://:9090", "http://localhost:9090/": "localhost:9090", "HTTP://localhost:9090/metrics": "localhost:9090",
	} {
		got, err := parseHTTPAddress(typed)
		require.NoError(t, err, typed)
		assert.Equal(t, want, got.String())
	}
	for _, typed := range []string{"", "localhost", "65536", "-1", "shm://127.0.0.1:9090", "https://localhost:9090", "tcpx://:1"} {
		_, err := parseHTTPAddress(typed)
		assert.Error(t, err, typed)
	}
}

func TestProxyDrainFreesThePortAndKeepsTheMetrics(t *testing.T) {
	backend := listenTCP(t)
	old := rnetCommand(t, "proxy", "-metrics", anyPort, "-drain", "5m", anyPort, backend.Addr().String()).start()
	client, server := connectThrough(t, old.address(), backend)
	old.signal(syscall.SIGTERM).stderr.await(t, "draining open=1")

	successor := rnetCommand(t, "proxy", old.address(), backend.Addr().String()).start()
	connectThrough(t, successor.address(), backend)
	old.awaitSeries("rnet_proxy_draining 1", "rnet_proxy_relays 1", "rnet_proxy_relays_total 1")

	require.NoError(t, client.Close())
	assert.Empty(t, receiveAll(t, server))
	require.NoError(t, server.Close())
	old.exits(0)
}

// The proxy is stopped, so the clients wait in the kernel's queue when the signal comes.
func TestProxyDrainServesTheClientsThatWaitForAccept(t *testing.T) {
	for _, transports := range []string{"shm,tcp", "tcp"} {
		backend := listenTCP(t)
		proxy := rnetCommand(t, "proxy", "-transports", transports, "-drain", "5m", anyPort, backend.Addr().String()).start()
		address := proxy.address()
		proxy.signal(syscall.SIGSTOP)
		require.NoError(t, unix.Waitid(unix.P_PID, proxy.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil))
		clients := make([]*net.TCPConn, 100)
		for i := range clients {
			clients[i] = dialTCP(t, address)
			send(t, clients[i], "question")
			require.NoError(t, clients[i].CloseWrite())
		}
		proxy.signal(syscall.SIGTERM).signal(syscall.SIGCONT)
		require.Equal(t, strconv.Itoa(len(clients)), proxy.stderr.await(t, `draining open=(\d+) `))

		for range clients {
			server := acceptTCP(t, backend)
			send(t, server, receiveAll(t, server)+"ed")
			require.NoError(t, server.Close())
		}
		for _, client := range clients {
			assert.Equal(t, "questioned", receiveAll(t, client))
		}
		proxy.exits(0)
	}
}
