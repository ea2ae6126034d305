// Package rnetprom exports rnet's statistics to Prometheus.
//
//	prometheus.MustRegister(rnetprom.NewCollector())
//
// Series are per transport or device, not per connection, so there are few of
// them. Each exists at zero before its first event, which rate() would otherwise
// miss. docs/operating.md lists them.
package rnetprom

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/rsock-go/rnet/internal/series"
)

// NewCollector returns a collector of the process's [github.com/rsock-go/rnet.ReadStats].
func NewCollector() prometheus.Collector { return collector(series.Read) }

type collector func() []series.Family

func describe(f series.Family) *prometheus.Desc {
	return prometheus.NewDesc(f.Name, f.Help, f.Labels, nil)
}

func (read collector) Describe(out chan<- *prometheus.Desc) {
	for _, f := range read() {
		out <- describe(f)
	}
}

func (read collector) Collect(out chan<- prometheus.Metric) {
	for _, f := range read() {
		desc, kind := describe(f), prometheus.GaugeValue
		if f.Counter {
			kind = prometheus.CounterValue
		}
		for _, s := range f.Samples {
			m, err := prometheus.NewConstMetric(desc, kind, s.Value, s.Labels...)
			if err != nil { // a device's name is no valid label
				m = prometheus.NewInvalidMetric(desc, err)
			}
			out <- m
		}
	}
}
