package perf

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/text"
	"github.com/rsock-go/rnet/internal/leaf/histogram"
)

// A Result is what a trial measured.
type Result struct {
	Mode    Mode `json:"mode"`
	Size    int  `json:"size"`
	Reverse bool `json:"reverse"`
	Checked bool `json:"checked"`
	// CPU is the client's, in cores. It is zero where the system cannot say.
	CPU float64 `json:"clientCores"`
	Figures
	// Servers splits the figures, if there are several targets.
	Servers []Figures `json:"servers,omitempty"`
}

// Figures sum up some connections. Bytes and messages count one direction.
type Figures struct {
	Server string `json:"server,omitempty"`
	// Transport and Device join with "+" where the connections differ, or where
	// one has moved.
	Transport         string      `json:"transport"`
	Device            string      `json:"device,omitempty"`
	Fallback          string      `json:"fallback,omitempty"`
	Connections       int         `json:"connections"`
	Seconds           float64     `json:"seconds"`
	Bytes             int64       `json:"bytes"`
	BitsPerSecond     float64     `json:"bitsPerSecond"`
	MessagesPerSecond float64     `json:"messagesPerSecond"`
	RoundTrip         *RoundTrips `json:"roundTripNanos,omitempty"`
	// TCPBytes are those that kernel TCP carried for connections that have a path, or
	// may get one. Of round trips, it counts the direction that had more.
	TCPBytes uint64 `json:"tcpBytes"`
	// The client's counters, on shm and RDMA.
	Moves        uint64 `json:"moves"`
	CreditStalls uint64 `json:"creditStalls"`
	WindowStalls uint64 `json:"windowStalls"`
	BufferStalls uint64 `json:"bufferStalls"`
	Wakeups      uint64 `json:"wakeups"`
}

// RoundTrips are quantiles, each within 1%.
type RoundTrips struct {
	P50  time.Duration `json:"p50"`
	P99  time.Duration `json:"p99"`
	P999 time.Duration `json:"p999"`
	Max  time.Duration `json:"max"`
}

func (t Trial) result(flows []*flow, start time.Time, cpu time.Duration) Result {
	r := Result{Mode: t.Mode, Size: t.Size, Reverse: t.Reverse, Checked: t.Check, Figures: t.sum(flows, start)}
	r.CPU = cpu.Seconds() / r.Seconds
	if len(t.Targets) > 1 {
		for own := range slices.Chunk(flows, max(t.Parallel, 1)) {
			figures := t.sum(own, start)
			figures.Server = own[0].target
			r.Servers = append(r.Servers, figures)
		}
	}
	return r
}

func (t Trial) sum(flows []*flow, start time.Time) Figures {
	sum := Figures{Connections: len(flows)}
	var transports, devices []string
	var trips histogram.Of[uint64]
	for _, f := range flows {
		sum.Bytes += f.bytes.Load()
		sum.Seconds = max(sum.Seconds, max(f.ended.Sub(start), 1).Seconds())
		if why, ok := errors.AsType[*rnet.FallbackError](rnet.FallbackReason(f.conn)); ok && why.Reason() != rnet.ReasonRestricted {
			sum.Fallback = why.Error()
		}
		if stats, ok := rnet.StatsOf(f.conn); ok {
			onTCP, moves := t.tcpBytes(f.before, stats), stats.Moves-f.before.Moves
			sum.TCPBytes += onTCP
			sum.Moves += moves
			transports = append(transports, carriers(f.before.Network, stats.Network, uint64(f.bytes.Load()), onTCP, moves)...)
			devices = append(devices, f.before.Device, stats.Device)
			sum.CreditStalls += stats.CreditStalls
			sum.WindowStalls += stats.WindowStalls
			sum.BufferStalls += stats.BufferStalls
			sum.Wakeups += stats.Wakeups
		} else {
			transports = append(transports, rnet.TCP.String())
		}
		if f.trips != nil {
			trips.Merge(f.trips)
		}
	}
	sum.Transport, sum.Device = distinct(transports), distinct(devices)
	sum.BitsPerSecond = float64(sum.Bytes) * 8 / sum.Seconds
	sum.MessagesPerSecond = float64(sum.Bytes) / float64(t.Size) / sum.Seconds
	if t.Mode == Latency {
		sum.RoundTrip = &RoundTrips{trips.Quantile(0.5), trips.Quantile(0.99), trips.Quantile(0.999), trips.Longest()}
	}
	return sum
}

// tcpBytes counts what kernel TCP has carried of the measured bytes.
func (t Trial) tcpBytes(before, after rnet.ConnStats) uint64 {
	sent, received := after.TCPBytesSent-before.TCPBytesSent, after.TCPBytesReceived-before.TCPBytesReceived
	switch {
	case t.Mode == Latency:
		return max(sent, received)
	case t.Reverse:
		return received
	}
	return sent
}

// carriers names what a flow's figures stand for, given its transport at the start
// and at the end. A sound path may leave a connection's first bytes to TCP, so a
// share of up to 1% with no move does not count.
func carriers(first, last string, total, onTCP, moves uint64) []string {
	if moves > 0 || onTCP*100 > total {
		return []string{first, last, rnet.TCP.String()}
	}
	return []string{first, last}
}

func distinct(names []string) string {
	names = slices.DeleteFunc(names, func(name string) bool { return name == "" })
	slices.Sort(names)
	return strings.Join(slices.Compact(names), "+")
}

// Path names what carried the bytes.
func (f Figures) Path() string {
	if f.Device == "" || !strings.Contains(f.Transport, "rdma") {
		return f.Transport
	}
	return strings.Replace(f.Transport, "rdma", "rdma:"+f.Device, 1)
}

// Summary gives the figures that matter for the mode.
func (f Figures) Summary() string {
	if rt := f.RoundTrip; rt != nil {
		return fmt.Sprintf("round trip p50 %-7s p99 %-7s p99.9 %-7s %12s",
			text.Duration(rt.P50), text.Duration(rt.P99), text.Duration(rt.P999), text.Rate(f.MessagesPerSecond, "msg"))
	}
	return fmt.Sprintf("%12s %12s", text.Rate(f.BitsPerSecond, "bit"), text.Rate(f.MessagesPerSecond, "msg"))
}
