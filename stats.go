package rnet

import (
	"log/slog"
	"net"

	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/negotiate"
	"github.com/rsock-go/rnet/rsock"
)

type (
	// ConnStats is the counters and state of a connection on shm or RDMA.
	ConnStats = rsock.ConnStats
	// DeviceStats sums the connections of a device, past and present.
	DeviceStats = rsock.DeviceStats
)

// Stats is the process's use of shm and RDMA at one moment.
type Stats struct {
	Devices []DeviceStats `json:"devices"`
	// Fallbacks counts, by [Reason], the connections of network "tcp" that stayed
	// on kernel TCP.
	Fallbacks map[string]uint64 `json:"fallbacks"`
	// PinnedBytes is the registered memory and queues held on adapters, out of
	// PinnedLimit. Both are zero until RDMA is first tried.
	PinnedBytes int64 `json:"pinnedBytes"`
	PinnedLimit int64 `json:"pinnedLimit"`
}

// ReadStats returns the process's statistics. It briefly locks each connection.
func ReadStats() Stats {
	host := negotiate.Default()
	stats := Stats{Devices: []DeviceStats{}, Fallbacks: host.Fallbacks()}
	for transport, stack := range host.OpenStacks {
		stats.Devices = append(stats.Devices, (*rsock.Stack)(stack).Stats()...)
		if transport == negotiate.RDMA {
			stats.PinnedBytes, stats.PinnedLimit = (*rsock.Stack)(stack).PinnedMemory()
		}
	}
	return stats
}

// LiveConns describes up to limit connections on shm and then RDMA, oldest
// first. On an adapter each costs a system call.
func LiveConns(limit int) []ConnStats {
	conns := []ConnStats{}
	for _, stack := range negotiate.Default().OpenStacks {
		for _, stream := range stack.Streams() {
			if len(conns) >= limit {
				return conns
			}
			conns = append(conns, (*rsock.Conn)(stream.View()).Stats())
		}
	}
	return conns
}

// StatsOf describes conn, looking through wrappers as [TransportOf] does. It
// returns false for a connection on kernel TCP.
func StatsOf(conn net.Conn) (ConnStats, bool) {
	if stream := negotiate.StreamOf(conn); stream != nil {
		return stream.Stats(), true
	}
	return ConnStats{}, false
}

// SetLogger sends the library's log to logger: fallbacks and refused requests
// at level Info, failed binds and failed connections at Warn. The default, nil,
// logs nothing.
func SetLogger(logger *slog.Logger) { logging.Set(logger) }
