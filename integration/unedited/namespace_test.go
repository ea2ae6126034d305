//go:build programs && linux

package unedited

import (
	"bytes"
	"flag"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// isolated builds the programs, and then runs the calling test again in a network
// namespace that has only loopback. It returns true there. Nothing of the caller's
// environment but PATH goes along, so no proxy and no RNET_ variable does.
func isolated(t *testing.T, programs ...string) bool {
	if os.Getenv(binVariable) != "" {
		output, err := exec.CommandContext(t.Context(), "ip", "link", "set", "lo", "up").CombinedOutput()
		require.NoError(t, err, "%s", output)
		return true
	}
	pattern := "^" + t.Name() + "$"
	if _, subtests, found := strings.Cut(flag.Lookup("test.run").Value.String(), "/"); found {
		pattern += "/" + subtests
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run="+pattern)
	flag.Visit(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") || f.Name == "test.short" {
			cmd.Args = append(cmd.Args, "-"+f.Name+"="+f.Value.String())
		}
	})
	cmd.Env = []string{binVariable + "=" + buildAll(t, programs), "PATH=" + os.Getenv("PATH") + ":/usr/sbin:/sbin", "TMPDIR=" + os.TempDir(), "HOME=" + t.TempDir()}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		Pdeathsig:   syscall.SIGKILL,
	}
	var output bytes.Buffer
	cmd.Stdout = io.MultiWriter(&output, t.Output())
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Run())
	require.True(t, strings.Contains(output.String(), "--- PASS: "+t.Name()+" ("), "the test did not run")
	return false
}

// kernelBytes is all that IP has delivered in this namespace, with its headers.
func kernelBytes(t *testing.T) uint64 {
	table, err := os.ReadFile("/proc/net/netstat")
	require.NoError(t, err)
	_, rows, _ := strings.Cut(string(table), "IpExt:")
	names, values, _ := strings.Cut(rows, "IpExt:")
	column := slices.Index(strings.Fields(names), "InOctets")
	require.NotEqual(t, -1, column, "%s", table)
	count, err := strconv.ParseUint(strings.Fields(values)[column], 10, 64)
	require.NoError(t, err)
	return count
}
