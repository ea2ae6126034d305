package rnetprom

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/series"
	"github.com/rsock-go/rnet/internal/test/testhost"
	"github.com/rsock-go/rnet/rsock"
)

type sample struct {
	name   string
	labels map[string]string
	value  float64
}

// scrape returns the series, by their text, of a host with one adapter.
func scrape(t *testing.T, stats rnet.Stats) map[string]sample {
	adapters := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(adapters, "mlx5_0"), 0o755))
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, registry.Register(collector(func() []series.Family { return series.Of(stats, adapters) })))
	families, err := registry.Gather()
	require.NoError(t, err)
	all := map[string]sample{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			s := sample{family.GetName(), map[string]string{}, m.GetCounter().GetValue() + m.GetGauge().GetValue()}
			text := s.name
			for _, label := range m.GetLabel() {
				s.labels[label.GetName()] = label.GetValue()
				text += " " + label.GetValue()
			}
			all[text] = s
		}
	}
	return all
}

// unusedHost returns the statistics of a process that has made no connection.
func unusedHost() rnet.Stats {
	defer testhost.Use(nil, nil, rsock.StackConfig{})()
	return rnet.ReadStats()
}

func TestEverySeriesExistsBeforeItsFirstEvent(t *testing.T) {
	stats := unusedHost()
	before := scrape(t, stats)
	for _, text := range []string{
		"rnet_paths_total shm", "rnet_paths_total rdma",
		"rnet_moves_total failed", "rnet_moves_total silent", "rnet_moves_total yielded", "rnet_moves_total restored",
	} {
		assert.Contains(t, before, text)
		assert.Zero(t, before[text].value, text)
	}
	stats.Devices = []rnet.DeviceStats{{Network: "shm", Name: "shm"}, {Network: "rdma", Name: "mlx5_0", FailedCompletions: map[string]uint64{}}}
	for status := ibv.Status(1); status < 32; status++ {
		stats.Devices[1].FailedCompletions[status.String()] = 1
	}
	after := scrape(t, stats)
	assert.ElementsMatch(t, slices.Collect(maps.Keys(before)), slices.Collect(maps.Keys(after)))

	var total float64
	for text, s := range after {
		if s.name == "rnet_failed_completions_total" {
			assert.Zero(t, before[text].value)
			total += s.value
		}
	}
	assert.EqualValues(t, 31, total)
	assert.EqualValues(t, 1, after["rnet_failed_completions_total mlx5_0 transport retries exceeded rdma"].value)
}

func operatingPage(t *testing.T) string {
	if _, err := os.Stat("../go.work"); err != nil {
		t.Skip("the docs are only in a checkout")
	}
	page, err := os.ReadFile("../docs/operating.md")
	require.NoError(t, err)
	return string(page)
}

func TestDocumentedAlertsNameSeriesThatExist(t *testing.T) {
	all := slices.Collect(maps.Values(scrape(t, unusedHost())))
	selectors := regexp.MustCompile(`\b(rnet_[a-z_]+)(?:\{(.*?)\})?`).FindAllStringSubmatch(operatingPage(t), -1)
	alerted := map[string]bool{}
	for _, selector := range selectors {
		named := slices.DeleteFunc(slices.Clone(all), func(s sample) bool { return s.name != selector[1] })
		require.NotEmpty(t, named, selector[0])
		for _, matcher := range regexp.MustCompile(`(\w+)(?:=~|!=|=)"(.*?)"`).FindAllStringSubmatch(selector[2], -1) {
			for value := range strings.SplitSeq(matcher[2], "|") {
				assert.True(t, slices.ContainsFunc(named, func(s sample) bool { return s.labels[matcher[1]] == value }), "%s: no %s", selector[0], value)
				alerted[selector[1]+" "+value] = true
			}
		}
	}
	// A new reason or cause is either harmless or worth the alert.
	harmless := []string{"restricted", "remote", "unavailable", "no_route", "brief", "unannounced", "refused", "ipsec", "yielded", "restored"}
	for name, counts := range map[string]map[string]uint64{"rnet_fallbacks_total": unusedHost().Fallbacks, "rnet_moves_total": unusedHost().Moves} {
		for value := range counts {
			assert.Equal(t, !slices.Contains(harmless, value), alerted[name+" "+value], "%s %s", name, value)
		}
	}
}
