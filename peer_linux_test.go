package rnet_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/rsock"
)

const peerNetworkVariable = "RNET_TEST_PEER_NETWORK"

type peerIDs struct {
	PID int `json:"peerPID"`
	UID int `json:"peerUID"`
}

func peerOf(conn net.Conn) peerIDs {
	stats, _ := rnet.StatsOf(conn)
	return peerIDs{stats.PeerPID, stats.PeerUID}
}

// serveStats sends its one client the statistics of their connection.
func serveStats(t *testing.T, network string) {
	ln := listen(t, rnet.ListenConfig{}, network, "127.0.0.1:0")
	fmt.Println(ln.Addr())
	conn, err := ln.Accept()
	closing(t, conn, err)
	_, err = conn.Read(make([]byte, 1))
	require.NoError(t, err)
	stats, _ := rnet.StatsOf(conn)
	require.NoError(t, json.NewEncoder(conn).Encode(stats))
	_, _ = io.Copy(io.Discard, conn)
}

func TestStatsNameThePeersProcessAndUser(t *testing.T) {
	if network := os.Getenv(peerNetworkVariable); network != "" {
		serveStats(t, network)
		return
	}
	const guest = 1234
	self := t.Name()
	for name, c := range map[string]struct {
		attr *syscall.SysProcAttr
		seen peerIDs // this process, by the child
	}{
		"same namespaces": {nil, peerIDs{os.Getpid(), os.Geteuid()}},
		"other namespaces": {&syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID,
			UidMappings: []syscall.SysProcIDMap{{ContainerID: guest, HostID: os.Geteuid(), Size: 1}},
		}, peerIDs{0, guest}},
	} {
		for _, network := range []string{"tcp", "shm"} {
			t.Run(name+"/"+network, func(t *testing.T) {
				cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+self+"$")
				cmd.Env, cmd.SysProcAttr = append(os.Environ(), peerNetworkVariable+"="+network), c.attr
				out, err := cmd.StdoutPipe()
				require.NoError(t, err)
				if err = cmd.Start(); err != nil && c.attr != nil && os.Getenv("CI") != "true" {
					t.Skip("no user namespaces:", err)
				}
				require.NoError(t, err)
				t.Cleanup(func() { _ = cmd.Wait() })
				lines := bufio.NewScanner(out)
				require.True(t, lines.Scan())

				conn, err := (&rnet.Dialer{NegotiationTimeout: patience}).Dial(network, lines.Text())
				closing(t, conn, err)
				_, err = conn.Write([]byte{0})
				require.NoError(t, err)
				var seen peerIDs
				require.NoError(t, json.NewDecoder(conn).Decode(&seen))
				assert.Equal(t, c.seen, seen)

				child := peerIDs{cmd.Process.Pid, os.Geteuid()}
				assert.Equal(t, child, peerOf(conn))
				require.NoError(t, conn.Close())
				require.NoError(t, cmd.Wait())
				assert.Equal(t, child, peerOf(conn), "after Close")
			})
		}
	}
}

func TestUnknownPeerIsNotTakenForRoot(t *testing.T) {
	unknown := peerIDs{0, -1}
	onTCP, _ := connectOver(t, rnet.TCP)
	assert.Equal(t, unknown, peerOf(onTCP))

	host := ibvtest.NewFabric(t, ibvtest.Config{}).Host(simulatedServer.Addr())
	stack, err := rsock.NewStack(host, rsock.StackConfig{})
	closing(t, stack, err)
	ln, err := stack.Listen(simulatedServer, rsock.ListenConfig{})
	closing(t, ln, err)
	onRDMA, err := stack.Dial(t.Context(), simulatedServer, rsock.DialConfig{})
	assert.Equal(t, unknown, peerOf(closing(t, onRDMA, err)))
}
