//go:build linux

package conformance

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

// childEnv tells a copy of the test binary "network address size".
const childEnv = "RNET_CONFORMANCE_CHILD"

const childSeed = 5

// TestChild is the other process. It dials its parent, writes, waits for the
// end of its input, closes and exits on the spot.
func TestChild(t *testing.T) {
	orders := os.Getenv(childEnv)
	if orders == "" {
		t.Skip("runs only as a child process")
	}
	var network, address string
	var size int
	_, err := fmt.Sscan(orders, &network, &address, &size)
	require.NoError(t, err)
	conn, err := testbed.Named(t, network).Dial(t.Context(), address)
	require.NoError(t, err)
	data := testbed.Bytes(childSeed, size)
	require.NoError(t, write(conn, data[:1]))
	require.NoError(t, errOf(io.Copy(io.Discard, os.Stdin)))
	require.NoError(t, write(conn, data[1:]))
	require.NoError(t, patient(conn).Close())
	syscall.Exit(0)
}

type child struct {
	conn    net.Conn
	process *os.Process
	// proceed is closed to let the child write all but its first byte.
	proceed io.Closer
	exited  <-chan error
}

// startChild returns once the child's first byte has been read.
func startChild(t *testing.T, n *testbed.Network, size int) child {
	t.Helper()
	ln := n.Listener(t)
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, "-test.run=^TestChild$")
	cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%s %s %d", childEnv, n.Name, ln.Addr(), size))
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	proceed, err := cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	wait := sync.OnceValue(cmd.Wait)
	t.Cleanup(func() { _ = wait() })
	exited := testbed.Go(func() error {
		// A child that fails to dial must not leave Accept waiting.
		defer ln.Close()
		return wait()
	})
	conn := testbed.Accept(t, ln)
	expect(t, conn, string(testbed.Bytes(childSeed, 1)))
	return child{conn, cmd.Process, proceed, exited}
}

func writeCloseExitDeliversAll(t *testing.T, n *testbed.Network) {
	t.Run("read after the exit", func(t *testing.T) {
		const size = 30_001
		c := startChild(t, n, size)
		require.NoError(t, c.proceed.Close())
		require.NoError(t, testbed.Await(t, c.exited))
		expectAll(t, c.conn, testbed.Bytes(childSeed, size)[1:])
	})
	t.Run("read meanwhile", func(t *testing.T) {
		size := n.Scale(8<<20) + 1
		c := startChild(t, n, size)
		require.NoError(t, c.proceed.Close())
		expectAll(t, c.conn, testbed.Bytes(childSeed, size)[1:])
		require.NoError(t, testbed.Await(t, c.exited))
	})
}

func closeDoesNotWaitForStoppedPeer(t *testing.T, n *testbed.Network) {
	c := startChild(t, n, 1)
	require.NoError(t, c.process.Signal(syscall.SIGSTOP))
	var stopped unix.Siginfo
	require.NoError(t, unix.Waitid(unix.P_PID, c.process.Pid, &stopped, unix.WSTOPPED|unix.WNOWAIT, nil))
	fill(t, c.conn)
	requireCloseReturns(t, c.conn)
}

func closeDoesNotWaitForDeadPeer(t *testing.T, n *testbed.Network) {
	c := startChild(t, n, 1)
	fill(t, c.conn)
	require.NoError(t, c.process.Kill())
	require.Error(t, testbed.Await(t, c.exited))
	requireCloseReturns(t, c.conn)
}

// requireCloseReturns lets Close report bytes that it could not deliver.
func requireCloseReturns(t *testing.T, conn net.Conn) {
	t.Helper()
	if err := testbed.Await(t, testbed.Go(conn.Close)); err != nil {
		require.IsType(t, (*net.OpError)(nil), err)
	}
	requireOpError(t, readByte(conn), "read", net.ErrClosed)
}
