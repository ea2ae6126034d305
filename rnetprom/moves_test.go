//go:build linux

package rnetprom_test

import (
	"encoding/json"
	"fmt"
	"html"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/test/testhost"
	"github.com/rsock-go/rnet/rnethttp"
	"github.com/rsock-go/rnet/rnetprom"
	"github.com/rsock-go/rnet/rsock"
)

// patience detects a hang, and says nothing about speed.
const patience = time.Minute

var fabricIP = netip.MustParseAddr("192.0.2.1")

// A pair is both ends of a connection: TCP on loopback, and a path on a simulated adapter.
type pair struct {
	t              *testing.T
	adapter        *ibvtest.Host
	client, server net.Conn
}

func connect(t *testing.T) pair {
	p := pair{t: t, adapter: ibvtest.NewFabric(t, ibvtest.Config{RetryTimeout: patience}).Host(fabricIP)}
	t.Cleanup(testhost.Use(nil, p.adapter, rsock.StackConfig{MemoryLimit: 32 << 20}))
	onFabric := func(netip.Addr) netip.Addr { return fabricIP }
	ln, err := (&rnet.ListenConfig{FabricAddr: onFabric}).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	p.client, err = (&rnet.Dialer{FabricAddr: onFabric, NegotiationTimeout: patience}).Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = p.client.Close() })
	p.server, err = ln.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = p.server.Close() })
	require.NoError(t, p.server.SetDeadline(time.Now().Add(patience)))
	return p
}

// writeUntilOn has only the client write, so that every move is the client's.
func (p pair) writeUntilOn(carrier string) rnet.ConnStats {
	for message := make([]byte, 100); ; {
		_, err := p.client.Write(message)
		require.NoError(p.t, err)
		_, err = io.ReadFull(p.server, message)
		require.NoError(p.t, err)
		if stats, _ := rnet.StatsOf(p.client); stats.Carrier == carrier {
			return stats
		}
	}
}

// exported returns a family's counters by their one label.
func exported(t *testing.T, name string) map[string]uint64 {
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, registry.Register(rnetprom.NewCollector()))
	families, err := registry.Gather()
	require.NoError(t, err)
	counts := map[string]uint64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			if family.GetName() == name {
				counts[m.GetLabel()[0].GetValue()] = uint64(m.GetCounter().GetValue())
			}
		}
	}
	return counts
}

func statusPage(query string) string {
	w := httptest.NewRecorder()
	rnethttp.Handler().ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/?"+query, nil))
	return w.Body.String()
}

// A journal holds the library's log.
type journal struct {
	mu   sync.Mutex
	text strings.Builder
}

func (j *journal) Write(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.Write(p)
}

// await waits, because each record comes from a goroutine of its own.
func (j *journal) await(t *testing.T, format string, args ...any) {
	t.Helper()
	assert.EventuallyWithT(t, func(t *assert.CollectT) {
		j.mu.Lock()
		defer j.mu.Unlock()
		assert.Contains(t, j.text.String(), fmt.Sprintf(format, args...))
	}, patience, time.Millisecond)
}

func TestAMoveIsCountedLoggedShownAndExported(t *testing.T) {
	for cause, fault := range map[string]struct{ begin, end func(*ibvtest.Host) }{
		"failed": {
			func(h *ibvtest.Host) { h.Inject(fabricIP, ibv.EventDeviceRemoved) },
			func(h *ibvtest.Host) { h.RestoreDevice(fabricIP) },
		},
		"silent": {
			func(h *ibvtest.Host) { h.Silence(fabricIP, true) },
			func(h *ibvtest.Host) { h.Silence(fabricIP, false) },
		},
	} {
		t.Run(cause, func(t *testing.T) {
			var log journal
			rnet.SetLogger(slog.New(slog.NewTextHandler(&log, nil)))
			defer rnet.SetLogger(nil)
			p := connect(t)
			ends := fmt.Sprintf("transport=rdma local=%v remote=%v", p.client.LocalAddr(), p.client.RemoteAddr())
			moves := map[string]uint64{"failed": 0, "silent": 0, "yielded": 0, "restored": 0}
			expectCounts := func() {
				t.Helper()
				paths := map[string]uint64{"rdma": 2, "shm": 0} // each end, once
				assert.Equal(t, paths, rnet.ReadStats().Paths)
				assert.Equal(t, paths, exported(t, "rnet_paths_total"))
				assert.Contains(t, statusPage(""), "<tr><th>rdma<th>shm\n<tr><td>2<td>0\n")
				assert.Equal(t, moves, rnet.ReadStats().Moves)
				assert.Equal(t, moves, exported(t, "rnet_moves_total"))
				assert.Contains(t, statusPage(""), fmt.Sprintf("<tr><th>failed<th>restored<th>silent<th>yielded\n<tr><td>%d<td>%d<td>%d<td>0\n",
					moves["failed"], moves["restored"], moves["silent"]))
			}
			before := p.writeUntilOn("rdma")
			expectCounts()
			onPath := rnet.ReadStats().Transports
			assert.Equal(t, 2, onPath["rdma"].Conns)

			fault.begin(p.adapter)
			away := p.writeUntilOn("tcp")
			moves[cause] = 1
			expectCounts()
			assert.EqualValues(t, 1, away.Moves)
			assert.Greater(t, away.TCPBytesSent, before.TCPBytesSent)
			assert.Equal(t, away.TCPBytesSent-before.TCPBytesSent, rnet.ReadStats().Transports["tcp"].BytesSent-onPath["tcp"].BytesSent)
			assert.Eventually(t, func() bool {
				now := rnet.ReadStats().Transports
				return now["tcp"].Conns > onPath["tcp"].Conns && now["tcp"].Conns+now["rdma"].Conns == onPath["tcp"].Conns+2
			}, patience, time.Millisecond, "a connection without a path is on TCP, and counts once")
			why, found := strings.CutPrefix(away.LastMove, cause+": ")
			assert.True(t, found, away.LastMove)
			log.await(t, `level=WARN msg="connection moved to kernel TCP" %s cause=%s error=%q`, ends, cause, why)
			assert.Regexp(t, `<td>tcp<td>[1-9].* / 0 B<td>1<small`, statusPage(""))
			assert.Contains(t, html.UnescapeString(statusPage("")), ">"+away.LastMove+"</small>")

			var page struct {
				Conns   []rnet.ConnStats
				Omitted int
			}
			require.NoError(t, json.Unmarshal([]byte(statusPage("format=json&limit=1")), &page))
			assert.Len(t, page.Conns, 1)
			assert.Equal(t, 1, page.Omitted, "a connection counts with or without a queue pair")

			fault.end(p.adapter)
			back := p.writeUntilOn("rdma")
			moves["restored"] = 1
			expectCounts()
			assert.EqualValues(t, 2, back.Moves)
			assert.Equal(t, "restored", back.LastMove)
			log.await(t, `level=INFO msg="connection moved to its path" %s cause=restored`, ends)
		})
	}
}
