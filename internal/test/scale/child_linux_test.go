package scale

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

const (
	nobody = 65534
	// commandPatience covers a thousand dials on an emulated device.
	commandPatience = 4 * testbed.Patience
)

func TestMain(m *testing.M) {
	if os.Getenv(peerVariable) != "" {
		playPeer()
	}
	leakcheck.Main(m)
}

// A peerProcess is the test's handle on a peer.
type peerProcess struct {
	*child.Process
	t *testing.T
}

// peerCommand fixes the cores, which the runtime's own threads and memory follow.
func peerCommand() *exec.Cmd {
	return child.Command(peerVariable+"=1", "GOMAXPROCS=2", "GORACE=halt_on_error=1")
}

// ordinaryUser returns a maker of commands that run this binary without the
// privilege that lifts RLIMIT_MEMLOCK.
func ordinaryUser(t *testing.T) func() *exec.Cmd {
	if os.Geteuid() != 0 {
		return peerCommand
	}
	// That user may not reach the binary where it is, nor the test's own folder.
	dir, err := os.MkdirTemp("", "rnet-scale") //nolint:usetesting // see above
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	binary, err := os.ReadFile(peerCommand().Path)
	require.NoError(t, err)
	path := filepath.Join(dir, "peer")
	require.NoError(t, os.WriteFile(path, binary, 0o700))
	require.NoError(t, os.Chown(path, nobody, nobody))
	require.NoError(t, os.Chown(dir, nobody, nobody))
	return func() *exec.Cmd {
		cmd := peerCommand()
		cmd.Path, cmd.Dir = path, dir
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		return cmd
	}
}

func startPeer(t *testing.T, cmd *exec.Cmd) *peerProcess {
	process, err := child.Start(cmd)
	require.NoError(t, err)
	t.Cleanup(func() {
		process.Kill()
		_ = process.Close()
	})
	return &peerProcess{process, t}
}

// try returns the reply to a command. A child that hangs prints its stacks.
func (c *peerProcess) try(cmd command) reply {
	c.t.Helper()
	require.NoError(c.t, child.Send(c.Channel, cmd))
	return c.reply(cmd)
}

func (c *peerProcess) reply(to command) reply {
	c.t.Helper()
	guard := time.AfterFunc(commandPatience, func() { _ = c.Cmd.Process.Signal(syscall.SIGQUIT) })
	defer guard.Stop()
	r, err := child.Receive[reply](c.Channel)
	require.NoError(c.t, err, "no reply to %+v", to)
	return r
}

func (c *peerProcess) do(cmd command) reply {
	c.t.Helper()
	r := c.try(cmd)
	require.Empty(c.t, r.Err, "%+v, with %d connections", cmd, r.Conns)
	return r
}

// A pair is two peers, one listening for the other.
type pair struct {
	client, server   *peerProcess
	network, address string
}

func newPair(client, server *peerProcess, network, anyPort string) pair {
	return pair{client, server, network, server.do(command{Verb: listen, Network: network, Address: anyPort}).Address}
}

func (p pair) dialUpTo(count int) command {
	return command{Verb: dial, Network: p.network, Address: p.address, Count: count}
}

// carry has every connection send size bytes and get them back, all at once.
func (p pair) carry(count, size int) { p.carryFrom(0, count, size) }

// carryFrom is for a client whose first connection is not the server's first.
func (p pair) carryFrom(first, count, size int) {
	t := p.server.t
	t.Helper()
	echoAll := command{Verb: echo, First: first, Count: count, Size: size}
	require.NoError(t, child.Send(p.server.Channel, echoAll))
	p.client.do(command{Verb: send, Count: count, Size: size})
	require.Empty(t, p.server.reply(echoAll).Err)
}

// measure returns the client's figures and the server's.
func (p pair) measure() [2]reply {
	return [2]reply{p.client.do(command{Verb: measure}), p.server.do(command{Verb: measure})}
}

var endNames = [2]string{"dialer", "listener"}
