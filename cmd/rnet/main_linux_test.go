package main

import (
	"encoding/json"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/cmd/rnet/internal/doctor"
	"github.com/rsock-go/rnet/cmd/rnet/internal/perf"
	"github.com/rsock-go/rnet/cmd/rnet/internal/selftest"
)

func TestHelpAndVersion(t *testing.T) {
	overview := rnetCommand(t, "help").exits(0).stdout.String()
	assert.Equal(t, overview, rnetCommand(t, "help", "help").exits(0).stdout.String())
	for _, c := range commands {
		assert.Contains(t, overview, c.summary)
		help := rnetCommand(t, "help", c.name).exits(0).stdout.String()
		assert.Contains(t, help, "Usage: rnet "+c.name)
		assert.Equal(t, c.verbatim == nil, strings.Contains(help, "-json"))
		assert.Equal(t, help, rnetCommand(t, c.name, "--help").exits(0).stdout.String())
	}
	assert.Contains(t, rnetCommand(t, "version").exits(0).stdout.String(), runtime.Version())
	assert.Equal(t, runtime.Version(), decode[doctor.System](rnetCommand(t, "version", "-json").exits(0)).Go)
}

func TestWrongUsage(t *testing.T) {
	for line, want := range map[string]string{
		"":                                   "Usage",
		"frob":                               "unknown command",
		"version x":                          "unexpected argument",
		"cat":                                "address is missing",
		"cat 127.0.0.1":                      "host:port",
		"cat udp://127.0.0.1:0":              "network",
		"cat 127.0.0.1:65536":                "port",
		"cat -- 127.0.0.1:0 -v":              `unexpected argument "-v"`,
		"cat 127.0.0.1:0 -frob":              "not defined",
		"cat 127.0.0.1:0 -allow x":           "subnet",
		"cat 127.0.0.1:0 -allow ::1":         "for the server",
		"selftest -allow ::1":                "for the server",
		"doctor -require x":                  "not rdma, shm or tcp",
		"doctor -device x":                   "give an address",
		"perf 127.0.0.1:0 -size 5M":          "must be from",
		"perf 127.0.0.1:0 -size 1K..64":      "upwards",
		"perf 127.0.0.1:0 -time 0s":          "must be from",
		"perf 127.0.0.1:0 -listen -check":    "for the client",
		"perf shm://127.0.0.1:0 -tcp":        "plain host:port",
		"proxy 127.0.0.1:0 127.0.0.1:0":      "itself",
		"selftest -listen":                   "address is missing",
		"selftest shm://127.0.0.1:0 -listen": "-transport",
	} {
		p := rnetCommand(t, strings.Fields(line)...).exits(exitUsage)
		assert.Contains(t, p.stderr.String(), want, line)
		assert.Empty(t, p.stdout.String(), line)
	}
}

func TestDoctorExitCode(t *testing.T) {
	report := decode[doctor.Report](rnetCommand(t, "doctor", "-require", "shm", "-json").exits(0))
	assert.Subset(t, report.Working, []string{"shm", "tcp"})
	for _, f := range report.Findings {
		assert.Equal(t, f.Status != doctor.OK, len(f.Fix) > 0, "%+v", f)
	}

	p := rnetCommand(t, "doctor")
	p.Env = append(p.Env, "RNET_TRANSPORTS=tcp")
	assert.Contains(t, p.exits(exitFailure).stderr.String(), "RDMA does not work")
	assert.Contains(t, p.stdout.String(), "fix: unset RNET_TRANSPORTS")
}

func TestDoctorDials(t *testing.T) {
	server := rnetCommand(t, "perf", "-listen", "shm://"+anyPort).start()
	assert.Contains(t, rnetCommand(t, "doctor", server.address(), "-require", "shm").exits(0).stdout.String(), "gets shm")

	plain := listenTCP(t).Addr().String()
	dial := decode[doctor.Report](rnetCommand(t, "doctor", plain, "-json").exits(0)).Dial
	assert.Equal(t, "tcp", dial.Transport)
	assert.Regexp(t, "shm: .+; rdma: .+", dial.Why)
	assert.Contains(t, rnetCommand(t, "doctor", plain, "-require", "shm").exits(exitFailure).stderr.String(), "gets tcp, not shm")

	closed := rnetCommand(t, "perf", "-listen", "shm://"+anyPort, "-allow", "127.0.0.2", "-v").start()
	assert.Contains(t, rnetCommand(t, "doctor", closed.address()).exits(exitFailure).stdout.String(), "[dial_failed]")
	closed.stderr.await(t, "request refused.*does not admit")
}

func TestDoctorSeesTheOtherNetwork(t *testing.T) {
	negotiating := rnetCommand(t, "perf", "-listen", anyPort).start()
	assert.Contains(t, rnetCommand(t, "doctor", "shm://"+negotiating.address()).exits(exitFailure).stdout.String(), "with no shm://")
}

func perfRows(t *testing.T, args ...string) []perfRow {
	t.Helper()
	p := rnetCommand(t, append([]string{"perf", "-json", "-check", "-time", "10ms"}, args...)...)
	rows := decode[map[string][]perfRow](p.exits(0))["results"]
	for _, row := range rows {
		assert.Positive(t, row.Bytes)
		assert.Zero(t, row.Bytes%int64(row.Size))
		assert.InEpsilon(t, float64(row.Bytes)*8, row.BitsPerSecond*row.Seconds, 1e-6)
		assert.Equal(t, row.Mode == perf.Latency, row.RoundTrip != nil)
	}
	return rows
}

func TestPerfCombinations(t *testing.T) {
	server := rnetCommand(t, "perf", "-listen", "shm://"+anyPort).start()
	rows := perfRows(t, server.address(), "-mode", "throughput,latency,rate", "-size", "1,64K..100K", "-wait", "poll,sleep")
	require.Len(t, rows, 18)
	for i, row := range rows {
		assert.Equal(t, []perf.Mode{perf.Throughput, perf.Latency, perf.Rate}[i/6], row.Mode)
		assert.Equal(t, []int{1, 64 << 10, 100 << 10}[i/2%3], row.Size)
		assert.Equal(t, []wait{"poll", "sleep"}[i%2], row.Wait)
		assert.Equal(t, "shm", row.Transport)
	}

	second := rnetCommand(t, "perf", "-listen", "shm://"+anyPort).start()
	row := perfRows(t, server.address(), second.address(), "-parallel", "3", "-reverse")[0]
	assert.Equal(t, 6, row.Connections)
	require.Len(t, row.Servers, 2)
	assert.Equal(t, second.address(), row.Servers[1].Server)
	assert.Equal(t, row.Bytes, row.Servers[0].Bytes+row.Servers[1].Bytes)

	server.signal(os.Interrupt).exits(0)
}

func TestPerfBesideTCP(t *testing.T) {
	server := rnetCommand(t, "perf", "-listen", anyPort).start()
	rows := perfRows(t, server.address(), "-tcp")
	require.Len(t, rows, 2)
	// On a loaded machine the negotiation may time out.
	assert.Equal(t, rows[0].Transport == "tcp", rows[0].Fallback != "")
	assert.Equal(t, "tcp", rows[1].Transport)

	text := rnetCommand(t, "perf", server.address(), "-mode", "latency", "-time", "10ms").exits(0).stdout.String()
	assert.Regexp(t, `^latency .* 64 B x1 +round trip p50`, text)
}

func TestPerfProgressAndInterrupt(t *testing.T) {
	server := rnetCommand(t, "perf", "-listen", "shm://"+anyPort, "-max-time", "5m").start()
	assert.Contains(t, rnetCommand(t, "perf", server.address(), "-time", "6m").exits(exitFailure).stderr.String(), "limit of 5m")

	client := rnetCommand(t, "perf", server.address(), "-time", "5m", "-interval", "10ms").start()
	client.stderr.await(t, "bit/s")
	assert.Contains(t, client.signal(os.Interrupt).exits(exitFailure).stderr.String(), "rnet perf: interrupted")

	client = rnetCommand(t, "perf", server.address(), "-time", "5m", "-interval", "10ms").start()
	client.stderr.await(t, "bit/s")
	server.signal(syscall.SIGTERM).exits(0)
	assert.Empty(t, client.exits(exitFailure).stdout.String())
}

func TestLostResultsFail(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer full.Close()
	server := rnetCommand(t, "perf", "-listen", "shm://"+anyPort).start()
	for _, p := range []*process{
		rnetCommand(t, "doctor", "-require", "shm"),
		rnetCommand(t, "perf", server.address(), "-time", "1ms"),
		smallSelftest(t, "-transport", "tcp"),
	} {
		p.Stdout = full
		assert.Contains(t, p.exits(exitFailure).stderr.String(), "no space")
	}
}

func smallSelftest(t *testing.T, args ...string) *process {
	return rnetCommand(t, append([]string{"selftest", "-bytes", "1M", "-conns", "8", "-time", "10ms"}, args...)...)
}

func TestSelftestAlone(t *testing.T) {
	for transport, ranOn := range map[string]string{"shm": "shared memory", "tcp": "kernel TCP"} {
		report := decode[selftest.Report](smallSelftest(t, "-transport", transport, "-json").exits(0))
		assert.True(t, report.Passed)
		assert.GreaterOrEqual(t, len(report.Checks), 13)
		require.Len(t, report.Figures, 3)
		assert.Equal(t, ranOn, report.Figures[0].RanOn)
	}

	p := smallSelftest(t)
	p.Env = append(p.Env, "RNET_TRANSPORTS=shm,tcp")
	assert.Contains(t, p.exits(exitFailure).stdout.String(), "FAIL: rdma")
}

func TestSelftestBetweenProcesses(t *testing.T) {
	server := smallSelftest(t, "-transport", "shm", "-listen", anyPort).start()
	report := smallSelftest(t, "-transport", "shm", server.address()).exits(0).stdout.String()
	for _, want := range []string{runtime.Version(), "ok    half-close", "on shared memory", "> Working on this host", "PASS: shm"} {
		assert.Contains(t, report, want)
	}
	server.signal(os.Interrupt).exits(0)

	other := rnetCommand(t, "perf", "-listen", "shm://"+anyPort).start()
	report = smallSelftest(t, "-transport", "shm", hostPort(other.address())).exits(exitFailure).stdout.String()
	assert.Contains(t, report, "not rnet selftest")
}

func TestSelftestEscapesTheServersText(t *testing.T) {
	const foreign = "\x1b[2J\u009b2J\x7f\u202e\U000e0001"
	description, err := json.Marshal(doctor.Report{System: doctor.System{OS: foreign}})
	require.NoError(t, err)
	ln := listenTCP(t)
	defer (&perf.Server{Description: description}).Start(t.Context(), ln)()

	asText := smallSelftest(t, "-transport", "tcp", ln.Addr().String()).exits(0)
	asJSON := smallSelftest(t, "-transport", "tcp", ln.Addr().String(), "-json").exits(0)
	assert.NotRegexp(t, `[\x1b\x{9b}\x7f\x{202e}\x{e0001}]`, asText.stdout.String()+asJSON.stdout.String())
	assert.Equal(t, foreign, decode[selftest.Report](asJSON).Peer.System.OS)
}
