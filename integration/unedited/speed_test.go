//go:build programs && linux

package unedited

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	rounds = flag.Int("rounds", 0, "measure speed, in this many rounds")
	length = flag.Duration("time", 1500*time.Millisecond, "how long each workload runs in a round")
)

func TestSpeedOfNATS(t *testing.T)  { nats.measure(t) }
func TestSpeedOfEtcd(t *testing.T)  { etcd.measure(t) }
func TestSpeedOfCaddy(t *testing.T) { caddy.measure(t) }

// measure prints a table. Each round has new servers, and the builds take turns to go first.
func (p product) measure(t *testing.T) {
	if *rounds <= 0 {
		t.Skip("needs -rounds")
	}
	if !isolated(t, p.server, p.client) {
		return
	}
	results := map[workload]map[build][]result{}
	for _, w := range p.workloads {
		results[w] = map[build][]result{}
	}
	order := slices.Clone(builds)
	for range *rounds {
		for _, b := range order {
			t.Run(string(b), func(t *testing.T) {
				c := p.run(t, b)
				c.work(t, p.client, "-ops=1", p.workloads[0].name) // so that the cluster has formed
				for _, w := range p.workloads {
					results[w][b] = append(results[w][b], c.work(t, p.client, "-for="+length.String(), w.name))
				}
			})
		}
		slices.Reverse(order)
	}
	if t.Failed() {
		return
	}

	rate := func(r result) float64 { return float64(r.Ops) / r.Elapsed.Seconds() }
	cpu := func(r result) float64 { return float64(r.cpu.Microseconds()) / float64(r.Ops) }
	var table strings.Builder
	table.WriteString("| work | plain, per second | rnet | ratio | plain, µs of CPU each | rnet | on TCP with rnet |\n|---|---|---|---|---|---|---|\n")
	for _, w := range p.workloads {
		before, after := results[w][plain], results[w][withRnet]
		fmt.Fprintf(&table, "| %s: %s | %v | %v | %.2f | %v | %v | %.1f%% |\n", p.server, w.description,
			summarize(before, rate), summarize(after, rate), summarize(after, rate).median/summarize(before, rate).median,
			summarize(before, cpu), summarize(after, cpu), 100*summarize(after, result.kernelShare).median)
	}
	t.Logf("medians of %d rounds, ± the farthest round's distance:\n%s", *rounds, &table)
}

type summary struct{ median, spread float64 }

func (s summary) String() string { return fmt.Sprintf("%.0f ±%.0f%%", s.median, 100*s.spread) }

func summarize(results []result, figure func(result) float64) summary {
	var values []float64
	for _, r := range results {
		values = append(values, figure(r))
	}
	slices.Sort(values)
	n := len(values)
	median := (values[(n-1)/2] + values[n/2]) / 2
	return summary{median, max(values[n-1]-median, median-values[0]) / median}
}
