// Package work defines the workloads: what the client does and measures, and
// how the server answers.
package work

import (
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"

	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

const (
	smallMessage  = 64
	mediumMessage = 2 << 10
	// MaxSize is the largest message.
	MaxSize = 64 << 20
	// MaxPeers is the most server processes that one workload has.
	MaxPeers       = 64
	maxCallers     = 4096
	maxBulkCallers = 256
	maxRedisValue  = 4 << 20
	maxConnections = 1_000_000
	// maxClients keeps a crowd's threads well within the usual kernel.pid_max.
	maxClients = 2048
	maxCycles  = 100_000_000
)

// A Workload is one row of the comparison.
type Workload struct {
	Name string
	// Headline is the figure by which contenders are compared.
	Headline stats.Unit
	Needs    contender.Ability
	// Size is set for the plain round-trip and write workloads. Only those are
	// plotted, and only those can be run by outside tools.
	Size int
	// IgnoresPayload is set if it works when only the number of bytes arrives.
	IgnoresPayload bool

	Peers     int  // server processes
	OneProc   bool // both ends run with GOMAXPROCS=1
	BusyCores bool // another process keeps every core busy
	Placement Placement
	Ulimit    int  // the servers' limit on descriptors, or 0 to inherit it
	OneHost   bool // it cannot run with -peer
	Proxied   bool // it runs the rnet command
	Run       func(*Client) (stats.Figures, error)
	Serve     func(*Server, net.Listener) error

	n int // the number in its name
}

// A family is the workloads named PREFIX-N.
type family struct {
	prefix   string
	limit    int
	headline stats.Unit
	needs    contender.Ability
	run      func(c *Client, n int) (stats.Figures, error)
	serve    func(*Server, net.Listener) error
}

var families = []family{
	{"rtt", MaxSize, stats.TimePerOp, contender.OneStream, (*Client).roundTrips, serveStreams},
	{"write", MaxSize, stats.Rate, contender.OneStream, (*Client).writes, serveStreams},
	{"lend", MaxSize, stats.Rate, contender.OneStream, (*Client).loans, serveStreams},
	{"bulk", maxCallers, stats.Throughput, contender.ManyStreams, (*Client).parallelWrites, serveStreams},
	{"servefile", MaxSize, stats.Throughput, contender.FullConn, (*Client).downloads, serveFile},
	{"allreduce", MaxSize, stats.Throughput, contender.FullConn, (*Client).allReduces, serveRank},
	{"fanout", MaxPeers, stats.Rate, contender.ManyStreams, (*Client).fanout, serveStreams},
	{"http", maxCallers, stats.Rate, contender.FullConn, (*Client).httpRequests, serveHTTP},
	grpcStyle{size: smallMessage}.family("grpc", maxCallers),
	grpcStyle{size: smallMessage, stock: true}.family("grpc-stock", maxCallers),
	grpcStyle{size: grpcBulkMessage}.family("grpc-bulk", maxBulkCallers),
	grpcStyle{size: grpcBulkMessage, stock: true}.family("grpc-bulk-stock", maxBulkCallers),
	grpcStyle{size: grpcBulkMessage, raw: true}.family("grpc-bulk-raw", maxBulkCallers),
	{"proxy-redis", maxRedisValue, stats.Rate, contender.FullConn, (*Client).proxiedRedis, nil},
	{"yamux", maxCallers, stats.Throughput, contender.FullConn, (*Client).yamuxBulk, serveYamux},
	{"idle", maxConnections, residentPerEnd, contender.ManyStreams, (*Client).idle, serveStreams},
	{"idle-read", maxConnections, residentPerEnd, contender.ManyStreams, (*Client).idleReading, serveStreams},
	{"busy-among", maxConnections, stats.Rate, contender.ManyStreams, (*Client).busyAmong, serveStreams},
	{"incast", maxCallers, stats.Throughput, contender.ManyStreams, (*Client).incast, serveStreams},
	{"stalled", maxCallers, stats.Rate, contender.ManyStreams, (*Client).stalled, serveStreams},
	{"dial", maxCycles, stats.Rate, contender.ManyStreams, (*Client).dialCycles, serveDials},
	{"fleet", maxClients, memoryPerClient, contender.FullConn, (*Client).fleet, serveStreams},
	{"ulimit", maxClients, clientsServed, contender.FullConn, (*Client).underUlimit, serveStreams},
}

func (f family) least() int64 {
	if f.prefix == "ulimit" {
		return leastUlimit
	}
	return 1
}

func (f family) member(name string, n int) Workload {
	w := Workload{Name: name, Headline: f.headline, Needs: f.needs, Peers: 1, Serve: f.serve, n: n}
	w.Run = func(c *Client) (stats.Figures, error) { return f.run(c, n) }
	switch f.prefix {
	case "rtt", "write":
		w.Size, w.IgnoresPayload = n, true
	case "lend":
		w.IgnoresPayload = true
	case "fanout":
		w.Peers = n
	case "allreduce":
		w.Peers, w.OneHost = ranks-1, true
	case "fleet":
		w.Peers, w.OneHost = 2, true
	case "ulimit":
		w.Ulimit, w.OneHost = n, true
	case "proxy-redis":
		w.Peers, w.OneHost, w.Proxied = 0, true, true
	}
	return w
}

// A variant is a family's member under a name of its own, with any changes.
type variant struct {
	of     string
	change func(*Workload)
}

var variants = map[string]variant{
	"rtt-busy":           {"rtt-64", func(w *Workload) { w.BusyCores = true }},
	"rtt-1p":             {"rtt-64", func(w *Workload) { w.OneProc = true }},
	"rtt-pinned":         {"rtt-64", placed(OwnCores)},
	"rtt-onecore":        {"rtt-64", placed(OneCore)},
	"rtt-quota":          {"rtt-64", placed(OwnQuotas)},
	"rtt-moved":          {"rtt-64", func(w *Workload) { w.Run, w.OneHost = (*Client).movedRoundTrips, true }},
	"neighbour":          {"bulk-1", func(w *Workload) { w.Run, w.Headline = (*Client).quietNeighbour, stats.P50 }},
	"dial":               {"dial-1", func(w *Workload) { w.Run = (*Client).dialRate }},
	"servefile":          {of: "servefile-16m"},
	"grpc-bulk":          {of: "grpc-bulk-1"},
	"grpc-bulk-stock":    {of: "grpc-bulk-stock-1"},
	"grpc-bulk-raw":      {of: "grpc-bulk-raw-1"},
	"proxy-redis":        {of: "proxy-redis-64"},
	"proxy-redis-single": {"proxy-redis-64", func(w *Workload) { w.Run = (*Client).proxiedRedisAlone }},
	"allreduce":          {of: "allreduce-64m"},
}

func placed(p Placement) func(*Workload) {
	return func(w *Workload) { w.Placement, w.OneHost = p, true }
}

// Find returns the workload with a name.
func Find(name string) (Workload, error) {
	if v, ok := variants[name]; ok {
		w, err := Find(v.of)
		w.Name, w.Size = name, 0
		if v.change != nil {
			v.change(&w)
		}
		return w, err
	}
	known := slices.Sorted(maps.Keys(variants))
	dash := strings.LastIndexByte(name, '-')
	for _, f := range families {
		if dash >= 0 && name[:dash] == f.prefix {
			n, err := settings.Size(name[dash+1:])
			if err != nil || n < f.least() || n > int64(f.limit) {
				return Workload{}, fmt.Errorf("workload %q: want %s-N with N from %d to %d", name, f.prefix, f.least(), f.limit)
			}
			return f.member(name, int(n)), nil
		}
		known = append(known, f.prefix+"-N")
	}
	return Workload{}, fmt.Errorf("unknown workload %q: want one of %s", name, strings.Join(known, ", "))
}

var (
	targets  = strings.Fields("rtt-64 write-2k write-64 write-1m http-1 http-64 grpc-1 grpc-64 yamux-16 fanout-16 rtt-busy rtt-1p")
	everyday = strings.Fields("neighbour bulk-16 bulk-128 servefile grpc-64 grpc-bulk grpc-bulk-raw allreduce proxy-redis proxy-redis-single proxy-redis-256k rtt-pinned rtt-onecore rtt-moved rtt-quota")
	scale    = strings.Fields("idle-100 idle-1000 idle-10000 idle-read-10000 busy-among-10000 incast-256 stalled-64 dial dial-100000")
)

// Groups are the names that stand for several workloads.
var Groups = map[string][]string{
	"basic":    {"rtt-64", "write-2k", "write-1m"},
	"targets":  targets,
	"everyday": everyday,
	"scale":    scale,
	"fleet":    {"fleet-1000", "ulimit-256"},
	"engine":   {"rtt-64", "write-64", "write-2k", "write-1m"},
	"lending":  {"write-2k", "lend-2k", "write-64k", "lend-64k", "write-1m", "lend-1m"},
	"all":      slices.Concat(targets, everyday, scale),
	"sweep":    slices.Concat(sweep("rtt"), sweep("write")),
}

func sweep(prefix string) (names []string) {
	for size := range strings.FieldsSeq("1 4 16 64 256 1k 4k 16k 64k 256k 1m 4m") {
		names = append(names, prefix+"-"+size)
	}
	return names
}
