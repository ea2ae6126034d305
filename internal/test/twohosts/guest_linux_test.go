package twohosts

import (
	"context"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
	"github.com/rsock-go/rnet/internal/test/twohosts/lockstep"
)

const client, server = lockstep.Client, lockstep.Server

// cases run in this order in both guests. To add one, such as a command run at
// both ends, write it as one script that asks g.Host which part to play.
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
	{"ClientKilled", func(g *guest) { killed(g, client, "rdma") }},
	{"ServerKilled", func(g *guest) { killed(g, server, "rdma") }},
	{"ClientKilledUnderTCP", func(g *guest) { killed(g, client, "tcp") }},
	{"ServerKilledUnderTCP", func(g *guest) { killed(g, server, "tcp") }},
	{"DeviceRemoved", deviceRemoved},
	{"DeviceRemovedUnderTCP", deviceRemovedUnderTCP},
	{"GuestVanishes", guestVanishes}, // nothing can follow it
}

func TestMain(m *testing.M) {
	if network, address, ok := strings.Cut(os.Getenv(victimVariable), " "); ok {
		playVictim(network, address)
	}
	leakcheck.Main(m)
}

func TestTwoHosts(t *testing.T) {
	if !lockstep.InGuest() {
		t.Skip("runs in the guests of lab/test-two-hosts")
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) { c.play(&guest{lockstep.Start(t)}) })
	}
}

type guest struct{ *lockstep.Guest }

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
	if g.Host == client {
		return service{address: net.JoinHostPort(os.Getenv("RDMA_PEER"), g.Hear("port"))}
	}
	ln, err := listen(g.Context(), network, address)
	require.NoError(g, err)
	g.Cleanup(func() { assert.NoError(g, ln.Close()) })
	g.Tell("port", portOf(ln.Addr().String()))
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
	if g.Host == client {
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
