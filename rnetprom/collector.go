// Package rnetprom exports rnet's statistics to Prometheus.
//
//	prometheus.MustRegister(rnetprom.NewCollector())
//
// Series are per device, not per connection, so there are few of them. Each
// exists at zero before its first event, which rate() would otherwise miss.
// docs/operating.md lists them.
package rnetprom

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/rsock-go/rnet"
)

func deviceDesc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("rnet_"+name, help, append([]string{"transport", "device"}, labels...), nil)
}

var (
	bytesDesc       = deviceDesc("bytes_total", "Bytes of application data.", "direction")
	segmentsDesc    = deviceDesc("segments_total", "Messages of application data.", "direction")
	stallsDesc      = deviceDesc("stalls_total", "Waits of writers, by what they lacked.", "cause")
	updatesDesc     = deviceDesc("updates_total", "Returns of credits or window, alone or piggybacked on data.", "sent")
	completionsDesc = deviceDesc("completions_total", "Completions of every status.")
	failuresDesc    = deviceDesc("failed_completions_total", "Completions that failed.", "status")
	wakeupsDesc     = deviceDesc("wakeups_total", "Blocked calls that slept rather than spun.")
	interruptsDesc  = deviceDesc("interrupts_total", "Times that a completion channel woke the process.")
	probesDesc      = deviceDesc("keepalive_probes_total", "Probes of a peer's device, for keepalive or to tell a silent path.")
	spilledDesc     = deviceDesc("spilled_bytes_total", "Unread bytes moved out of registered memory.")
	srqLimitsDesc   = deviceDesc("srq_limit_events_total", "Times that the shared receive queue ran low.")
	connsDesc       = deviceDesc("connections", "Connections that hold a queue pair.")
	cqsDesc         = deviceDesc("completion_queues", "Open completion queues.")
	poolDesc        = deviceDesc("pool_bytes", "Registered buffers.", "direction")
	poolInUseDesc   = deviceDesc("pool_in_use_bytes", "Registered buffers that are posted or hold data.", "direction")

	fallbacksDesc   = prometheus.NewDesc("rnet_fallbacks_total", "Connections that began with only kernel TCP.", []string{"reason"}, nil)
	pathsDesc       = prometheus.NewDesc("rnet_paths_total", "Connections of network tcp that have had a path.", []string{"transport"}, nil)
	movesDesc       = prometheus.NewDesc("rnet_moves_total", "Times that a connection's writes left its path or came back to it.", []string{"cause"}, nil)
	pinnedDesc      = prometheus.NewDesc("rnet_pinned_bytes", "Memory pinned on adapters, queues included.", nil, nil)
	pinnedLimitDesc = prometheus.NewDesc("rnet_pinned_limit_bytes", "The most memory that may be pinned.", nil, nil)
)

// NewCollector returns a collector of the process's [rnet.ReadStats].
func NewCollector() prometheus.Collector { return collector{rnet.ReadStats, "/sys/class/infiniband"} }

type collector struct {
	read func() rnet.Stats
	// adapterDir has an entry for each of the host's adapters.
	adapterDir string
}

// Describe collects from made-up statistics, in which every series exists at zero too.
func (collector) Describe(out chan<- *prometheus.Desc) {
	one := map[string]uint64{"": 0}
	prometheus.DescribeByCollect(collector{read: func() rnet.Stats { return rnet.Stats{Fallbacks: one, Paths: one, Moves: one} }}, out)
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	stats := c.read()
	for _, device := range c.withUnused(stats.Devices) {
		collectDevice(out, device)
	}
	collectCounts(out, fallbacksDesc, stats.Fallbacks)
	collectCounts(out, pathsDesc, stats.Paths)
	collectCounts(out, movesDesc, stats.Moves)
	out <- metric(pinnedDesc, prometheus.GaugeValue, float64(stats.PinnedBytes))
	out <- metric(pinnedLimitDesc, prometheus.GaugeValue, float64(stats.PinnedLimit))
}

// metric does not panic on a device whose name is no valid label.
func metric(desc *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) prometheus.Metric {
	m, err := prometheus.NewConstMetric(desc, kind, value, labels...)
	if err != nil {
		return prometheus.NewInvalidMetric(desc, err)
	}
	return m
}

func collectCounts(out chan<- prometheus.Metric, desc *prometheus.Desc, byLabel map[string]uint64) {
	for label, n := range byLabel {
		out <- metric(desc, prometheus.CounterValue, float64(n), label)
	}
}

func collectDevice(out chan<- prometheus.Metric, d rnet.DeviceStats) {
	counter := func(desc *prometheus.Desc, n uint64, labels ...string) {
		out <- metric(desc, prometheus.CounterValue, float64(n), append([]string{d.Network, d.Name}, labels...)...)
	}
	gauge := func(desc *prometheus.Desc, n int, labels ...string) {
		out <- metric(desc, prometheus.GaugeValue, float64(n), append([]string{d.Network, d.Name}, labels...)...)
	}
	counter(bytesDesc, d.BytesSent, "send")
	counter(bytesDesc, d.BytesReceived, "receive")
	counter(segmentsDesc, d.SegmentsSent, "send")
	counter(segmentsDesc, d.SegmentsReceived, "receive")
	counter(stallsDesc, d.CreditStalls, "credit")
	counter(stallsDesc, d.WindowStalls, "window")
	counter(stallsDesc, d.BufferStalls, "buffer")
	counter(updatesDesc, d.UpdatesAlone, "alone")
	counter(updatesDesc, d.UpdatesPiggybacked, "piggybacked")
	counter(completionsDesc, d.Completions)
	for status, n := range everyFailure(d.FailedCompletions) {
		counter(failuresDesc, n, status)
	}
	counter(wakeupsDesc, d.Wakeups)
	counter(interruptsDesc, d.Interrupts)
	counter(probesDesc, d.Probes)
	counter(spilledDesc, d.BytesSpilled)
	counter(srqLimitsDesc, d.SRQLimits)
	gauge(connsDesc, d.Conns)
	gauge(cqsDesc, d.CQs)
	gauge(poolDesc, d.SendPoolBytes, "send")
	gauge(poolDesc, d.RecvPoolBytes, "receive")
	gauge(poolInUseDesc, d.SendPoolInUse, "send")
	gauge(poolInUseDesc, d.RecvPoolInUse, "receive")
}
