//go:build programs && linux

package unedited

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

// A cluster is a product's servers, which run until the test ends.
type cluster struct {
	t     *testing.T
	build build
	// dir is where the servers and the client run.
	dir       string
	servers   []*exec.Cmd
	addresses []string
}

func newCluster(t *testing.T, b build) *cluster { return &cluster{t: t, build: b, dir: t.TempDir()} }

func (c *cluster) command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(c.t.Context(), c.build.path(program), args...)
	cmd.Dir, cmd.SysProcAttr = c.dir, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

func (c *cluster) write(name string, content []byte) {
	require.NoError(c.t, os.WriteFile(filepath.Join(c.dir, name), content, 0o644))
}

// serve starts a server that clients reach at address. args are words between spaces.
func (c *cluster) serve(address, program, args string) {
	server := c.command(program, strings.Fields(args)...)
	var log bytes.Buffer
	server.Stdout, server.Stderr = &log, &log
	require.NoError(c.t, server.Start())
	c.servers, c.addresses = append(c.servers, server), append(c.addresses, address)
	c.t.Cleanup(func() {
		err := server.Wait()
		if server.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
			c.t.Errorf("%s at %s ended by itself: %v", program, address, err)
		}
		if c.t.Failed() {
			const tail = 6 << 10
			c.t.Logf("the log of %s at %s ends:\n%s", program, address, log.Bytes()[max(0, log.Len()-tail):])
		}
	})
}

func (c *cluster) awaitListeners() {
	for _, address := range c.addresses {
		require.Eventually(c.t, func() bool {
			conn, err := net.Dial("tcp", address)
			return err == nil && conn.Close() == nil
		}, testbed.Patience, 20*time.Millisecond, "nothing listens at %s", address)
	}
}

// A result is what a client has done and verified.
type result struct {
	Ops, Payload uint64
	Elapsed      time.Duration
	// These cover the client's whole life. cpu is its own and the servers'.
	kernelBytes uint64
	cpu         time.Duration
}

func (r result) kernelShare() float64 { return float64(r.kernelBytes) / float64(r.Payload) }

// work runs a client. limit is its flag -ops or -for.
func (c *cluster) work(t *testing.T, client, limit, workload string) (r result) {
	cmd := c.command(client, append([]string{limit, workload}, c.addresses...)...)
	cmd.Stderr = t.Output()
	bytesBefore, cpuBefore := kernelBytes(t), c.cpu(t)
	output, err := cmd.Output()
	require.NoError(t, err, "%v", cmd)
	require.NoError(t, json.Unmarshal(output, &r))
	r.kernelBytes = kernelBytes(t) - bytesBefore
	r.cpu = c.cpu(t) - cpuBefore + cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
	return r
}

func (c *cluster) cpu(t *testing.T) (total time.Duration) {
	const tick, utimeAfterName = 10 * time.Millisecond, 11
	for _, server := range c.servers {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", server.Process.Pid))
		require.NoError(t, err)
		_, afterName, _ := strings.Cut(string(stat), ") ")
		for _, field := range strings.Fields(afterName)[utimeAfterName:][:2] {
			ticks, err := strconv.Atoi(field)
			require.NoError(t, err)
			total += time.Duration(ticks) * tick
		}
	}
	return total
}
