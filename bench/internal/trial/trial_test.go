//go:build linux

package trial

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/bench/internal/work"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) {
	RunIfChild()
	// With the race detector, every child would sleep for a second as it exits.
	_ = os.Setenv("GORACE", os.Getenv("GORACE")+" atexit_sleep_ms=0")
	leakcheck.Main(m)
}

func brief(workload, contender string) Spec {
	return Spec{Workload: workload, Contender: contender, Time: 5 * time.Millisecond, Timeout: 2 * time.Minute}
}

func requireMeasured(t *testing.T, spec Spec) Result {
	t.Helper()
	result := Run(spec)
	require.Zero(t, result.Problem)
	w, err := work.Find(spec.Workload)
	require.NoError(t, err)
	_, measured := result.Figures.Get(w.Headline)
	require.True(t, measured, "no %s in %v", w.Headline, result.Figures)
	return result
}

func TestEveryWorkload(t *testing.T) {
	for workload := range strings.FieldsSeq(`rtt-1 rtt-1m write-1 write-1m lend-1 lend-1m http-2 grpc-2 yamux-2 fanout-2 rtt-busy rtt-1p
		idle-10 idle-read-10 busy-among-10 incast-4 stalled-2 dial dial-10
		neighbour bulk-2 servefile-100k allreduce-1 allreduce-100k rtt-onecore rtt-moved
		grpc-stock-1 grpc-bulk grpc-bulk-raw-2`) {
		t.Run(workload, func(t *testing.T) { requireMeasured(t, brief(workload, "tcp")) })
	}
}

func TestHostContenders(t *testing.T) {
	for contender, chosen := range map[string]map[string]int{
		"unix": nil, "ring": nil, "shm": nil, "sim": nil, "fallback": {"tcp": 1},
	} {
		t.Run(contender, func(t *testing.T) {
			assert.Equal(t, chosen, requireMeasured(t, brief("rtt-64", contender)).Chosen)
			requireMeasured(t, brief("write-2k", contender))
			requireMeasured(t, brief("lend-64k", contender))
		})
	}
}

// A loaded machine may rightly make auto fall back, so any transport will do.
func TestAutoNamesItsChoice(t *testing.T) {
	assert.Len(t, requireMeasured(t, brief("rtt-64", "auto")).Chosen, 1)
}

func TestMisfitsAreSkippedWithAReason(t *testing.T) {
	for reason, spec := range map[string]Spec{
		"single stream":      brief("dial", "ring"),
		"no deadlines":       brief("http-1", "rsockets"),
		"only rtt-SIZE":      brief("rtt-busy", "verbs"),
		"no payload":         brief("http-1", "sim"),
		"separate processes": brief("rtt-pinned", "sim"),
		"only on tcp, auto":  brief("proxy-redis", "unix"),
		"needs -addr":        brief("rtt-64", "rsockets"),
	} {
		result := Run(spec)
		assert.Contains(t, result.Skipped, reason)
		assert.Empty(t, result.Figures)
	}
}

func TestAbsentToolIsSkipped(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	assert.Equal(t, Problem{Skipped: "rstream is not installed"}, Run(brief("rtt-64", "rstream-tcp")).Problem)
	assert.Equal(t, Problem{Skipped: "redis-server is not installed"}, Run(brief("proxy-redis", "tcp")).Problem)
}

func TestToolCountIsCalibratedToTheTime(t *testing.T) {
	dir := t.TempDir()
	script := "#!/bin/sh\necho 'custom    64      1       1k      125k        0.00s      0.51       1.00'\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, "rstream"), []byte(script), 0o755))
	t.Setenv("PATH", dir)
	assert.InDelta(t, 2500, requireMeasured(t, brief("rtt-64", "rstream-tcp")).ToolCount, 1)
}

func TestTimeoutEndsARound(t *testing.T) {
	spec := brief("idle-1", "tcp")
	spec.Time, spec.Timeout = time.Hour, time.Millisecond
	assert.Contains(t, Run(spec).Failed, "no result within 1ms")
}

func TestBothEndsAreProfiled(t *testing.T) {
	spec := brief("rtt-64", "tcp")
	spec.Profile = filepath.Join(t.TempDir(), "run")
	requireMeasured(t, spec)
	for _, suffix := range []string{".client.prof", ".server.prof"} {
		info, err := os.Stat(spec.Profile + suffix)
		require.NoError(t, err)
		assert.NotZero(t, info.Size())
	}
}

func TestDaemon(t *testing.T) {
	ln, err := net.Listen("tcp", loopback+":0")
	require.NoError(t, err)
	served := make(chan error)
	go func() {
		served <- Daemon{IP: loopback, Workloads: []string{"fanout-2"}, Timeout: 2 * time.Minute}.Serve(ln)
	}()
	defer func() {
		require.NoError(t, ln.Close())
		assert.ErrorIs(t, <-served, net.ErrClosed)
	}()
	remote := func(workload, contender, ip string) Spec {
		spec := brief(workload, contender)
		spec.Daemon, spec.IP = ln.Addr().String(), ip
		return spec
	}

	assert.Contains(t, Run(remote("rtt-64", "tcp", loopback)).Failed, "not started with -work rtt-64")
	assert.Contains(t, Run(remote("fanout-2", "tcp", "127.0.0.2")).Failed, "same -addr")
	assert.Contains(t, Run(remote("fanout-2", "unix", loopback)).Skipped, "one host")

	conn, err := net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	_, err = conn.Write([]byte("not JSON\n"))
	require.NoError(t, err)
	refusal, err := child.Receive[reply](child.NewChannel(conn, conn))
	require.NoError(t, err)
	assert.Contains(t, refusal.Failed, "bad request")

	requireMeasured(t, remote("fanout-2", "tcp", loopback))
}
