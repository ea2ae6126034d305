//go:build linux

package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/bench/internal/trial"
	"github.com/rsock-go/rnet/bench/internal/work"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) {
	trial.RunIfChild()
	leakcheck.Main(m)
}

func TestCommand(t *testing.T) {
	dir := t.TempDir()
	results := filepath.Join(dir, "results.txt")
	var out strings.Builder
	args := strings.Fields("-work rtt-64 -net tcp,verbs -rounds 1 -time 5ms")
	require.NoError(t, run(append(args, "-plot", dir, "-benchstat", results), &out))
	assert.Regexp(t, `(?m)^  tcp +[\d.]+ \S?s `, out.String())
	assert.Contains(t, out.String(), "verbs: not run: needs -addr")
	assert.FileExists(t, filepath.Join(dir, "latency.svg"))
	text, err := os.ReadFile(results)
	require.NoError(t, err)
	assert.Contains(t, string(text), "\nBenchmarkRnet/work=rtt-64/net=tcp 1 ")
}

func TestProxiesNeedTheCommand(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	var out strings.Builder
	require.NoError(t, run(strings.Fields("-work proxy-redis -net tcp"), &out))
	assert.Contains(t, out.String(), "tcp: not run: needs -rnet")
}

func TestBadOptions(t *testing.T) {
	for args, want := range map[string]string{
		"-work rtt-64,nope":                    `unknown workload "nope"`,
		"-net ,":                               "list is empty",
		"-rounds 0":                            "-rounds",
		"-time 0":                              "-time",
		"-time 1h":                             "-timeout",
		"-serve :7000":                         "-serve",
		"-serve 0.0.0.0:7000":                  "wildcard",
		"-serve 127.0.0.1:1 -peer 127.0.0.1:1": "different hosts",
		"rtt-64":                               "unexpected argument",
	} {
		_, err := parseOptions(strings.Fields(args), io.Discard)
		assert.ErrorContains(t, err, want, args)
	}
}

func TestGroupsExpandInOrderWithoutRepeats(t *testing.T) {
	o, err := parseOptions(strings.Fields("-work write-1m,basic,all,sweep -net Unix,HOST,all,device,"), io.Discard)
	require.NoError(t, err)
	assert.Equal(t, []string{"write-1m", "rtt-64", "write-2k", "write-64"}, o.workloads[:4])
	assert.Equal(t, []string{"unix", "tcp", "ring"}, o.contenders[:3])
}

func TestRoundsRotateAndDropAFailedContender(t *testing.T) {
	var order string
	block, err := interleave(options{rounds: 3, contenders: []string{"a", "b", "c"}}, work.Workload{Name: "w"},
		func(spec trial.Spec) trial.Result {
			if order += spec.Contender; order == "abcb" {
				return trial.Result{Problem: trial.Problem{Failed: "broken"}}
			}
			return trial.Result{Figures: stats.Figures{{Unit: stats.Rate, Value: 1}}}
		})
	assert.EqualError(t, err, "w failed on b")
	assert.Equal(t, "abc"+"bca"+"ca", order)
	assert.Len(t, block.Rows[0].Rounds, 3)
	assert.Empty(t, block.Rows[1].Rounds)
	assert.Equal(t, "FAILED in round 2: broken", block.Rows[1].Note)
}
