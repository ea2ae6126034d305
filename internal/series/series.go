// Package series defines rnet's Prometheus series, for package rnetprom and for
// the rnet command, which does without Prometheus's library.
//
// Module rnetprom may be built with a later rnet than its own. So Family, Sample
// and Read are kept as if they were public.
package series

import (
	"maps"
	"slices"

	"github.com/rsock-go/rnet"
)

// A Family is the series of one name.
type Family struct {
	Name, Help string
	// Counter is false for a gauge.
	Counter bool
	Labels  []string
	Samples []Sample
}

// A Sample is one series. It has a value for each of its family's labels.
type Sample struct {
	Labels []string
	Value  float64
}

// Read returns every family, with the process's present values.
func Read() []Family { return Of(rnet.ReadStats(), "/sys/class/infiniband") }

// Of returns every family, whatever stats holds. adapterDir has an entry for each
// of the host's adapters.
func Of(stats rnet.Stats, adapterDir string) []Family {
	var t Table
	t.addProcess(stats)
	t.addDevices(withUnused(stats.Devices, adapterDir))
	return t.Families()
}

// A Table collects families. The zero value is empty.
type Table struct{ families []*Family }

// An Adder adds a sample to its family.
type Adder func(value float64, labels ...string)

// Counter adds a family whose values never fall.
func (t *Table) Counter(name, help string, labels ...string) Adder {
	return t.add(&Family{Name: name, Help: help, Counter: true, Labels: labels})
}

// Gauge adds any other family.
func (t *Table) Gauge(name, help string, labels ...string) Adder {
	return t.add(&Family{Name: name, Help: help, Labels: labels})
}

func (t *Table) add(f *Family) Adder {
	t.families = append(t.families, f)
	return func(value float64, labels ...string) { f.Samples = append(f.Samples, Sample{labels, value}) }
}

// Families returns them in the order in which they were added.
func (t *Table) Families() []Family {
	families := make([]Family, len(t.families))
	for i, f := range t.families {
		families[i] = *f
	}
	return families
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

func (add Adder) each(byLabel map[string]uint64) {
	for _, label := range sortedKeys(byLabel) {
		add(float64(byLabel[label]), label)
	}
}

func (t *Table) addProcess(s rnet.Stats) {
	conns := t.Gauge("rnet_transport_connections", "Open connections, by the transport that they are on.", "transport")
	bytes := t.Counter("rnet_transport_bytes_total", "Bytes of application data, by the transport that carried them.", "transport", "direction")
	for _, name := range sortedKeys(s.Transports) {
		use := s.Transports[name]
		conns(float64(use.Conns), name)
		bytes(float64(use.BytesSent), name, "send")
		bytes(float64(use.BytesReceived), name, "receive")
	}
	t.Counter("rnet_unmeasured_connections_total", "Plain TCP connections that closed before any of their bytes were counted.")(float64(s.Unmeasured))

	t.Counter("rnet_fallbacks_total", "Connections that began with only kernel TCP.", "reason").each(s.Fallbacks)
	t.Counter("rnet_paths_total", "Connections of network tcp that have had a path.", "transport").each(s.Paths)
	t.Counter("rnet_moves_total", "Times that a connection's writes left its path or came back to it.", "cause").each(s.Moves)
	t.Gauge("rnet_pinned_bytes", "Memory pinned on adapters, queues included.")(float64(s.PinnedBytes))
	t.Gauge("rnet_pinned_limit_bytes", "The most memory that may be pinned.")(float64(s.PinnedLimit))

	used := t.Gauge("rnet_budget_used", "What rnet holds of a resource of the process. Memory and address space are in bytes.", "resource")
	limit := t.Gauge("rnet_budget_limit", "The share of the process's limit on a resource that rnet keeps to.", "resource")
	for _, name := range sortedKeys(s.Budgets) {
		used(float64(s.Budgets[name].Used), name)
		limit(float64(s.Budgets[name].Limit), name)
	}
}

func (t *Table) addDevices(devices []rnet.DeviceStats) {
	counter := func(name, help string, labels ...string) Adder {
		return t.Counter(name, help, append([]string{"transport", "device"}, labels...)...)
	}
	gauge := func(name, help string, labels ...string) Adder {
		return t.Gauge(name, help, append([]string{"transport", "device"}, labels...)...)
	}
	var (
		bytes       = counter("rnet_bytes_total", "Bytes of application data.", "direction")
		segments    = counter("rnet_segments_total", "Messages of application data.", "direction")
		stalls      = counter("rnet_stalls_total", "Waits of writers, by what they lacked.", "cause")
		updates     = counter("rnet_updates_total", "Returns of credits or window, alone or piggybacked on data.", "sent")
		completions = counter("rnet_completions_total", "Completions of every status.")
		failures    = counter("rnet_failed_completions_total", "Completions that failed.", "status")
		wakeups     = counter("rnet_wakeups_total", "Blocked calls that slept rather than spun.")
		interrupts  = counter("rnet_interrupts_total", "Times that a completion channel woke the process.")
		probes      = counter("rnet_keepalive_probes_total", "Probes of a peer's device, for keepalive or to tell a silent path.")
		spilled     = counter("rnet_spilled_bytes_total", "Unread bytes moved out of registered memory.")
		srqLimits   = counter("rnet_srq_limit_events_total", "Times that the shared receive queue ran low.")
		conns       = gauge("rnet_connections", "Connections that hold a queue pair.")
		cqs         = gauge("rnet_completion_queues", "Open completion queues.")
		pool        = gauge("rnet_pool_bytes", "Registered buffers.", "direction")
		poolInUse   = gauge("rnet_pool_in_use_bytes", "Registered buffers that are posted or hold data.", "direction")
	)
	for _, d := range devices {
		count := func(add Adder, n uint64, labels ...string) {
			add(float64(n), append([]string{d.Network, d.Name}, labels...)...)
		}
		level := func(add Adder, n int, labels ...string) { count(add, uint64(n), labels...) }
		count(bytes, d.BytesSent, "send")
		count(bytes, d.BytesReceived, "receive")
		count(segments, d.SegmentsSent, "send")
		count(segments, d.SegmentsReceived, "receive")
		count(stalls, d.CreditStalls, "credit")
		count(stalls, d.WindowStalls, "window")
		count(stalls, d.BufferStalls, "buffer")
		count(updates, d.UpdatesAlone, "alone")
		count(updates, d.UpdatesPiggybacked, "piggybacked")
		count(completions, d.Completions)
		byStatus := everyFailure(d.FailedCompletions)
		for _, status := range sortedKeys(byStatus) {
			count(failures, byStatus[status], status)
		}
		count(wakeups, d.Wakeups)
		count(interrupts, d.Interrupts)
		count(probes, d.Probes)
		count(spilled, d.BytesSpilled)
		count(srqLimits, d.SRQLimits)
		level(conns, d.Conns)
		level(cqs, d.CQs)
		level(pool, d.SendPoolBytes, "send")
		level(pool, d.RecvPoolBytes, "receive")
		level(poolInUse, d.SendPoolInUse, "send")
		level(poolInUse, d.RecvPoolInUse, "receive")
	}
}
