package rnet

import (
	"log/slog"
	"net"
	"slices"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/negotiate"
	"github.com/rsock-go/rnet/rsock"
)

type (
	// ConnStats is the counters and state of a connection that has a path on shm or
	// RDMA, or may get one. The counters outlive its paths.
	ConnStats = rsock.ConnStats
	// DeviceStats sums the connections of a device, past and present.
	DeviceStats = rsock.DeviceStats
)

// Stats is the process's use of shm and RDMA at one moment.
type Stats struct {
	Devices []DeviceStats `json:"devices"`
	// Fallbacks counts, by [Reason], the connections of network "tcp" that began
	// with only kernel TCP, and Paths, by [Transport], those that have had a path.
	Fallbacks map[string]uint64 `json:"fallbacks"`
	Paths     map[string]uint64 `json:"paths"`
	// Moves counts the times that such a connection's writes changed carrier. They
	// leave a path that has "failed", is "silent" or was "yielded" to a busier
	// connection, and come back once it is "restored".
	Moves map[string]uint64 `json:"moves"`
	// Live counts the connections that [LiveConns] can describe.
	Live int `json:"live"`
	// PinnedBytes is the registered memory and queues held on adapters, out of
	// PinnedLimit. Both are zero until RDMA is first tried.
	PinnedBytes int64 `json:"pinnedBytes"`
	PinnedLimit int64 `json:"pinnedLimit"`
}

// ReadStats returns the process's statistics. It briefly locks each connection.
func ReadStats() Stats {
	host := negotiate.Default()
	stats := Stats{
		Devices: []DeviceStats{}, Fallbacks: host.Fallbacks(), Paths: map[string]uint64{},
		Moves: host.Anchored().Moves(), Live: len(liveConns(host)),
	}
	for _, transport := range []Transport{SHM, RDMA} {
		stats.Paths[transport.String()] = host.Anchored().GotPath(transport.String())
	}
	for transport, stack := range host.OpenStacks {
		stats.Devices = append(stats.Devices, (*rsock.Stack)(stack).Stats()...)
		if transport == negotiate.RDMA {
			stats.PinnedBytes, stats.PinnedLimit = (*rsock.Stack)(stack).PinnedMemory()
		}
	}
	return stats
}

// LiveConns describes up to limit connections that have a path on shm or RDMA, or
// may get one, oldest first. On an adapter each costs a system call.
func LiveConns(limit int) []ConnStats {
	all := liveConns(negotiate.Default())
	slices.SortStableFunc(all, func(a, b liveConn) int { return a.started.Compare(b.started) })
	conns := []ConnStats{}
	for _, conn := range all[:min(len(all), max(limit, 0))] {
		conns = append(conns, conn.stats())
	}
	return conns
}

type liveConn struct {
	started time.Time
	stats   func() ConnStats
}

func liveConns(host *negotiate.Host) (all []liveConn) {
	for _, conn := range host.Anchored().Conns() {
		all = append(all, liveConn{conn.Started(), conn.Stats})
	}
	for _, stack := range host.OpenStacks {
		for _, stream := range stack.Streams() {
			if stream.IsBare() {
				all = append(all, liveConn{stream.Started(), (*rsock.Conn)(stream.View()).Stats})
			}
		}
	}
	return all
}

// StatsOf describes conn, looking through wrappers as [TransportOf] does. It
// returns false for a connection that stays on kernel TCP for good.
func StatsOf(conn net.Conn) (ConnStats, bool) { return negotiate.StatsOf(conn) }

// SetLogger sends the library's log to logger: fallbacks, refused requests and
// ordinary moves at level Info; failed binds, failed connections and paths, and the
// moves that they cause at Warn. Nil logs nothing, and so does the default unless
// RNET_LOG is set.
func SetLogger(logger *slog.Logger) { logging.Set(logger) }
