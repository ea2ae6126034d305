package twohosts

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

const (
	// hostVariable is 1 in the guest that dials and 2 in the one that listens.
	hostVariable = "RNET_TEST_GUEST"
	// folderVariable names the shared folder.
	folderVariable = "RNET_TEST_NOTES"

	client, server = 1, 2
	// finished is the last note of a case, passed or failed.
	finished = "finished"
)

// cases run in this order in both guests. To add one, such as a command run at
// both ends, write it as one script that asks g.host which part to play.
var cases = []struct {
	name string
	play func(*guest)
}{
	{"TransportMatrix", transportMatrix},
	{"BlockedPort", blockedPort},
	{"LoopbackListener", loopbackListener},
	{"CatCommand", catCommand},
	{"LossDelayReordering", lossDelayReordering},
	{"CablePulledBriefly", cablePulledBriefly},
	{"LinkDownBriefly", linkDownBriefly},
	{"LinkDownForGood", linkDownForGood},
	{"ClientKilled", func(g *guest) { killed(g, client) }},
	{"ServerKilled", func(g *guest) { killed(g, server) }},
	{"DeviceRemoved", deviceRemoved},
	{"GuestVanishes", guestVanishes}, // nothing can follow it
}

func TestMain(m *testing.M) {
	if address := os.Getenv(victimVariable); address != "" {
		playVictim(address)
	}
	leakcheck.Main(m)
}

func TestTwoHosts(t *testing.T) {
	if os.Getenv(hostVariable) == "" {
		t.Skip("runs in the guests of lab/test-two-hosts")
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			g := &guest{T: t, host: ownHost(), said: map[string]int{}, heard: map[string]int{}}
			g.notes = filepath.Join(os.Getenv(folderVariable), c.name)
			// First in, so that it runs after the case's own repairs.
			t.Cleanup(func() { g.tell(finished, "") })
			// The other guest may still be booting, or timing out in the last case.
			g.tell("start", "")
			g.hearWithin("start", 3*testbed.Patience)
			c.play(g)
		})
	}
}

func ownHost() int {
	if os.Getenv(hostVariable) == "1" {
		return client
	}
	return server
}

// A guest is one side's view of a case.
type guest struct {
	*testing.T
	host  int
	notes string
	// said and heard count notes by topic, so that a topic can come again.
	said, heard map[string]int
}

func (g *guest) note(host int, topic string, number int) string {
	return fmt.Sprintf("%s.%d.%s.%d", g.notes, host, topic, number)
}

// tell leaves a note for the other guest. The rename makes it appear whole.
func (g *guest) tell(topic, text string) {
	g.said[topic]++
	path := g.note(g.host, topic, g.said[topic])
	require.NoError(g, os.WriteFile(path+".new", []byte(text), 0o644))
	require.NoError(g, os.Rename(path+".new", path))
}

func (g *guest) hear(topic string) string {
	g.Helper()
	return g.hearWithin(topic, testbed.Patience)
}

func (g *guest) hearWithin(topic string, limit time.Duration) string {
	g.Helper()
	g.heard[topic]++
	other := client + server - g.host
	for start := time.Now(); time.Since(start) < limit; time.Sleep(25 * time.Millisecond) {
		_, unfinished := os.Stat(g.note(other, finished, 1))
		if text, err := os.ReadFile(g.note(other, topic, g.heard[topic])); err == nil {
			return string(text)
		}
		if unfinished == nil {
			g.Fatalf("guest %d left the case before %q: its own log says why", other, topic)
		}
	}
	g.Fatalf("guest %d has not reached %q after %v", other, topic, limit)
	return ""
}

// meet returns once both guests have come this far.
func (g *guest) meet(topic string) {
	g.Helper()
	g.tell(topic, "")
	g.hear(topic)
}

// run runs a command, given as words between spaces, and returns its output.
func (g *guest) run(command string) string {
	g.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	defer cancel()
	words := strings.Fields(command)
	output, err := exec.CommandContext(ctx, words[0], words[1:]...).CombinedOutput()
	require.NoError(g, err, "%s: %s", command, output)
	return string(output)
}

// change runs a command, and returns a function that undoes it. That happens at
// the end of the case at the latest.
func (g *guest) change(command string, undo ...string) (restore func()) {
	g.Helper()
	g.run(command)
	restored := false
	restore = func() {
		if !restored {
			restored = true
			for _, step := range undo {
				g.run(step)
			}
		}
	}
	g.Cleanup(restore)
	return restore
}

// A small window keeps what must drain over a bad link short.
const window = 128 << 10

var (
	keepAlive = net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second}
	dialer    = rnet.Dialer{
		Timeout: testbed.Patience / 2, NegotiationTimeout: testbed.Patience / 4,
		KeepAliveConfig: keepAlive, ReadBuffer: window,
	}
	listenConfig = rnet.ListenConfig{KeepAliveConfig: keepAlive, ReadBuffer: window}
)

func ownAnyPort() string { return net.JoinHostPort(os.Getenv("RDMA_IP"), "0") }

// A service is a listener on the server, and its address on the client.
type service struct {
	ln      net.Listener
	address string
}

type listenFunc func(ctx context.Context, network, address string) (net.Listener, error)

func (g *guest) serve(listen listenFunc, network, address string) service {
	g.Helper()
	if g.host == client {
		return service{address: net.JoinHostPort(os.Getenv("RDMA_PEER"), g.hear("port"))}
	}
	ln, err := listen(g.Context(), network, address)
	require.NoError(g, err)
	g.Cleanup(func() { assert.NoError(g, ln.Close()) })
	g.tell("port", portOf(ln.Addr().String()))
	return service{ln: ln}
}

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}

func (s service) accept(limit time.Duration) (net.Conn, error) {
	_ = s.ln.(rnet.Listener).SetDeadline(time.Now().Add(limit))
	return s.ln.Accept()
}

type dialFunc func(network, address string) (net.Conn, error)

// connect returns this guest's end of a new connection.
func (g *guest) connect(s service, dial dialFunc, network string) (conn net.Conn) {
	g.Helper()
	var err error
	if g.host == client {
		conn, err = dial(network, s.address)
	} else {
		conn, err = s.accept(testbed.Patience)
	}
	require.NoError(g, err)
	g.Cleanup(func() { _ = conn.Close() })
	return conn
}

// redial dials until a link or device that has just come back takes traffic.
func (g *guest) redial(network, address string) (net.Conn, error) {
	for start := time.Now(); ; time.Sleep(250 * time.Millisecond) {
		conn, err := dialer.Dial(network, address)
		if err == nil || time.Since(start) > testbed.Patience/2 {
			g.Logf("the next dial ended after %v: %v", time.Since(start).Round(time.Millisecond), err)
			return conn, err
		}
	}
}
