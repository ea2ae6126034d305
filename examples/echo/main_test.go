//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// asProgram makes a copy of the test binary, and its children, run main.
const asProgram = "RNET_ECHO_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	leakcheck.Main(m)
}

func echo(t *testing.T, args ...string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 2*testbed.Patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, self, args...)
	cmd.Env = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0")
	return cmd
}

func requireReport(t *testing.T, cmd *exec.Cmd, transport string) {
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Regexp(t, `^transport: +(`+transport+`)\nround trip: \d.*\nthroughput: \d.*\nchecked: +[1-9]\d+ echoed bytes\n$`, string(output))
}

func TestNoArguments(t *testing.T) {
	transport := "shm|rdma"
	if testbed.AdapterPromised() {
		transport = "rdma"
	}
	requireReport(t, echo(t), transport)
}

func TestEachSideAlone(t *testing.T) {
	network, host := "shm", "127.0.0.1"
	if testbed.AdapterPromised() {
		network, host = "rdma", testbed.AdapterHosts()[0].String()
	}
	server := echo(t, "-network", network, "-listen", net.JoinHostPort(host, "0"))
	output, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	defer func() { _, _ = server.Process.Kill(), server.Wait() }()
	var address string
	_, err = fmt.Fscanf(output, "listening on %s\n", &address)
	require.NoError(t, err)
	requireReport(t, echo(t, "-network", network, "-connect", address, "-duration", "20ms"), network)
}

func TestBadUsage(t *testing.T) {
	for args, want := range map[string]struct {
		code int
		text string
	}{
		"-listen :0 -connect :0": {2, "at most one"},
		"-duration 0":            {2, "positive"},
		"-network pigeon":        {1, "unknown network pigeon"},
	} {
		cmd := echo(t, strings.Fields(args)...)
		output, _ := cmd.CombinedOutput()
		assert.Equal(t, want.code, cmd.ProcessState.ExitCode(), args)
		assert.Contains(t, string(output), want.text)
	}
}

func TestWrongEchoIsNoticed(t *testing.T) {
	against := func(serve func(net.Conn)) net.Conn {
		client, server := testbed.KernelTCP(t).Pair(t)
		go func() {
			defer server.Close()
			serve(server)
		}()
		return client
	}
	otherBytes := func(conn net.Conn) { _, _ = io.Copy(conn, testbed.Stream(1)) }
	tooFewBytes := func(conn net.Conn) {
		// Hiding ReadFrom avoids splice, whose pooled pipes would look like a leak.
		_, _ = io.CopyN(struct{ io.Writer }{conn}, conn, 1000)
		_, _ = io.Copy(io.Discard, conn)
	}
	_, err := medianRoundTrip(against(otherBytes), time.Millisecond)
	require.ErrorIs(t, err, errWrongEcho)
	_, err = stream(against(otherBytes), time.Millisecond)
	require.ErrorIs(t, err, errWrongEcho)
	_, err = stream(against(tooFewBytes), time.Millisecond)
	require.ErrorIs(t, err, errWrongEcho)
}
