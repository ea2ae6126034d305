package rnet

import (
	"log/slog"
	"math"
	"net"
	"slices"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/logging"
	"github.com/rsock-go/rnet/internal/leaf/ration"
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

// Stats is the process's use of the transports at one moment.
type Stats struct {
	// Transports has an entry for each [Transport], under its name.
	Transports map[string]TransportStats `json:"transports"`
	// Unmeasured counts the plain TCP connections that closed before any of their
	// bytes were counted in Transports. See [CountBytes].
	Unmeasured uint64 `json:"unmeasured"`

	Devices []DeviceStats `json:"devices"`
	// Fallbacks counts, by [Reason], the connections of network "tcp" that began
	// with only kernel TCP, and Paths, by [Transport], those that have had a path.
	Fallbacks map[string]uint64 `json:"fallbacks"`
	Paths     map[string]uint64 `json:"paths"`
	// Moves counts the times that such a connection's writes changed carrier. They
	// leave a path that has "failed", is "silent" or was "yielded" to a busier
	// connection or a limit, and come back once it is "restored".
	Moves map[string]uint64 `json:"moves"`
	// Live counts the connections that [LiveConns] can describe.
	Live int `json:"live"`
	// PinnedBytes is the registered memory and queues held on adapters, out of
	// PinnedLimit. Both are zero until RDMA is first tried.
	PinnedBytes int64 `json:"pinnedBytes"`
	PinnedLimit int64 `json:"pinnedLimit"`
	// Budgets has rnet's share of the process's "descriptors", "mappings", "memory"
	// and "address_space". The last two are in bytes.
	Budgets map[string]BudgetStats `json:"budgets"`
}

// TransportStats is one transport's part of the process's connections and bytes.
type TransportStats struct {
	// Conns counts the open connections for which [TransportOf] gives the transport.
	Conns int `json:"conns"`
	// BytesSent and BytesReceived count what it has carried, for connections past and
	// present. They never fall. See [CountBytes] for what those of TCP can miss.
	BytesSent     uint64 `json:"bytesSent"`
	BytesReceived uint64 `json:"bytesReceived"`
}

// BudgetStats is what rnet holds of a resource, and the share of the process's
// limit that it keeps to. Where the process has no limit, Limit is math.MaxInt64.
type BudgetStats struct {
	Used  int64 `json:"used"`
	Limit int64 `json:"limit"`
}

// ReadStats returns the process's statistics. It briefly locks each connection, and
// makes two system calls for each that is plain TCP. It waits for no Read or Write.
func ReadStats() Stats {
	host := negotiate.Default()
	stats := Stats{
		Devices: []DeviceStats{}, Fallbacks: host.Fallbacks(), Paths: map[string]uint64{},
		Moves: host.Anchored().Moves(), Live: len(liveConns(host)), Budgets: readBudgets(),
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
	stats.Transports, stats.Unmeasured = readTransports(host, stats.Devices)
	return stats
}

func readTransports(host *negotiate.Host, devices []DeviceStats) (_ map[string]TransportStats, unmeasured uint64) {
	plain, anchored := negotiate.ReadPlainUse(), host.Anchored().ReadUse()
	all := map[string]TransportStats{
		TCP.String():  {plain.Open + anchored.WithoutPath, plain.Sent + anchored.TCPSent, plain.Received + anchored.TCPReceived},
		SHM.String():  {Conns: anchored.OnPath[SHM.String()]},
		RDMA.String(): {Conns: anchored.OnPath[RDMA.String()]},
	}
	for transport, stack := range host.OpenStacks {
		use := all[transport.String()]
		for _, stream := range stack.Streams() {
			if stream.IsHeld() {
				use.Conns++
			}
		}
		for _, device := range devices {
			if device.Network == transport.String() {
				use.BytesSent += device.BytesSent
				use.BytesReceived += device.BytesReceived
			}
		}
		all[transport.String()] = use
	}
	return all, plain.Unmeasured
}

func readBudgets() map[string]BudgetStats {
	read := func(r *ration.Ration) BudgetStats {
		const beyondAnyLimit = 1 << 59
		if share := r.Share(); share < beyondAnyLimit {
			return BudgetStats{r.Used(), share}
		}
		return BudgetStats{r.Used(), math.MaxInt64}
	}
	return map[string]BudgetStats{
		"descriptors": read(ration.Descriptors), "mappings": read(ration.Mappings),
		"memory": read(ration.Memory), "address_space": read(ration.AddressSpace),
	}
}

// CountBytes adds to [Stats.Transports] the bytes that conn has carried since they
// were last counted. It looks through wrappers as [TransportOf] does.
//
// A connection that stays on kernel TCP for good is plain: rnet sees none of its calls,
// and asks Linux for its bytes in [ReadStats]. So those between the last ReadStats
// and its Close are missed, unless the program calls CountBytes just before Close.
// For any other connection, and on other systems, the call does nothing.
func CountBytes(conn net.Conn) { negotiate.CountBytes(conn) }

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
