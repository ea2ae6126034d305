package scale

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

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

// A child is the test's handle on a peer.
type child struct {
	t        *testing.T
	cmd      *exec.Cmd
	commands *json.Encoder
	replies  *json.Decoder
}

func self(t *testing.T) *exec.Cmd {
	path, err := os.Executable()
	require.NoError(t, err)
	return exec.Command(path)
}

// ordinaryUser returns a maker of commands that run this binary without the
// privilege that lifts RLIMIT_MEMLOCK.
func ordinaryUser(t *testing.T) func() *exec.Cmd {
	if os.Geteuid() != 0 {
		return func() *exec.Cmd { return self(t) }
	}
	// That user may not reach the binary where it is, nor the test's own folder.
	dir, err := os.MkdirTemp("", "rnet-scale") //nolint:usetesting // see above
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	binary, err := os.ReadFile(self(t).Path)
	require.NoError(t, err)
	path := filepath.Join(dir, "peer")
	require.NoError(t, os.WriteFile(path, binary, 0o700))
	require.NoError(t, os.Chown(path, nobody, nobody))
	require.NoError(t, os.Chown(dir, nobody, nobody))
	return func() *exec.Cmd {
		cmd := exec.Command(path)
		cmd.Dir = dir
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		return cmd
	}
}

func startChild(t *testing.T, cmd *exec.Cmd) *child {
	// The runtime's own threads and memory follow the cores.
	cmd.Env = append(os.Environ(), peerVariable+"=1", "GOMAXPROCS=2", "GORACE=halt_on_error=1")
	cmd.Stderr = os.Stderr
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return &child{t, cmd, json.NewEncoder(in), json.NewDecoder(out)}
}

// try returns the reply to a command. A child that hangs prints its stacks.
func (c *child) try(cmd command) reply {
	c.t.Helper()
	require.NoError(c.t, c.commands.Encode(cmd))
	return c.reply(cmd)
}

func (c *child) reply(to command) (r reply) {
	c.t.Helper()
	guard := time.AfterFunc(commandPatience, func() { _ = c.cmd.Process.Signal(syscall.SIGQUIT) })
	defer guard.Stop()
	require.NoError(c.t, c.replies.Decode(&r), "no reply to %+v", to)
	return r
}

func (c *child) do(cmd command) reply {
	c.t.Helper()
	r := c.try(cmd)
	require.Empty(c.t, r.Err, "%+v, with %d connections", cmd, r.Conns)
	return r
}

// A pair is two peers, one listening for the other.
type pair struct {
	client, server   *child
	network, address string
}

func newPair(client, server *child, network, anyPort string) pair {
	return pair{client, server, network, server.do(command{Verb: listen, Network: network, Address: anyPort}).Address}
}

func (p pair) dialUpTo(count int) command {
	return command{Verb: dial, Network: p.network, Address: p.address, Count: count}
}

// carry has every connection send size bytes and get them back, all at once.
func (p pair) carry(count, size int) {
	t := p.server.t
	t.Helper()
	echoAll := command{Verb: echo, Count: count, Size: size}
	require.NoError(t, p.server.commands.Encode(echoAll))
	p.client.do(command{Verb: send, Count: count, Size: size})
	require.Empty(t, p.server.reply(echoAll).Err)
}

// measure returns the client's figures and the server's.
func (p pair) measure() [2]reply {
	return [2]reply{p.client.do(command{Verb: measure}), p.server.do(command{Verb: measure})}
}

var endNames = [2]string{"dialer", "listener"}
