//go:build linux

package trial

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/bench/internal/confine"
)

// startServer returns the process of a server that has answered.
func startServer(t *testing.T, limit confine.Limit) (pid int) {
	server, err := startChild("server", "", false, limit)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	_, err = call(&peer{Channel: server.Channel}, brief("rtt-64", "tcp").request())
	require.NoError(t, err)
	return server.Cmd.Process.Pid
}

func assertThreadsOn(t *testing.T, pid, core int) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
	require.NoError(t, err)
	require.Greater(t, len(threads), 1)
	for _, thread := range threads {
		status, err := os.ReadFile(thread)
		require.NoError(t, err)
		assert.Contains(t, string(status), fmt.Sprintf("\nCpus_allowed_list:\t%d\n", core))
	}
}

func TestEveryThreadIsConfined(t *testing.T) {
	cores, err := confine.Cores(1)
	require.NoError(t, err)
	assertThreadsOn(t, startServer(t, confine.Limit{Cores: cores}), cores[0])

	free := startServer(t, confine.Limit{})
	require.NoError(t, confine.Move(free, cores))
	assertThreadsOn(t, free, cores[0])
}

func TestQuotaIsEnteredOrSaysWhyNot(t *testing.T) {
	cgroup, err := confine.NewQuota()
	if err != nil {
		assert.Contains(t, Run(brief("rtt-quota", "tcp")).Skipped, confine.ErrUnavailable.Error())
		return
	}
	t.Cleanup(func() { assert.NoError(t, confine.RemoveQuota(cgroup)) })
	pid := startServer(t, confine.Limit{Cgroup: cgroup})
	members, err := os.ReadFile(filepath.Join(cgroup, "cgroup.procs"))
	require.NoError(t, err)
	assert.Equal(t, strconv.Itoa(pid)+"\n", string(members))
	requireMeasured(t, brief("rtt-quota", "tcp"))
}

func TestSignalsWaitForTheCgroupsRemoval(t *testing.T) {
	const variable, removed = "RNET_BENCH_TEST_SIGNAL", "removed"
	if number, err := strconv.Atoi(os.Getenv(variable)); err == nil {
		resume := holdSignals()
		runtime.LockOSThread() // so the signal is taken before Tgkill returns
		require.NoError(t, syscall.Tgkill(os.Getpid(), syscall.Gettid(), syscall.Signal(number)))
		fmt.Print(removed)
		resume()
		return
	}
	for _, s := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP} {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%d", variable, s))
		output, err := cmd.Output()
		assert.Contains(t, string(output), removed, s)
		assert.Equal(t, signal.Ignored(s), err == nil, "%v: %v", s, err)
	}
}

func TestPinningNeedsTwoCores(t *testing.T) {
	if _, err := confine.Cores(2); err != nil {
		assert.Equal(t, err.Error(), Run(brief("rtt-pinned", "tcp")).Skipped)
		return
	}
	requireMeasured(t, brief("rtt-pinned", "tcp"))
}
