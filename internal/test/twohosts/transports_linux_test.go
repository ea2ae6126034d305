package twohosts

import (
	"net"
	"os"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
)

// An endKind is a kind of program that may be at either end.
type endKind struct {
	name    string
	dial    dialFunc
	listen  listenFunc
	hasRDMA bool
}

func endKinds() []endKind {
	bareDialer, bareListener := dialer, listenConfig
	bareDialer.Transports = []rnet.Transport{rnet.TCP, rnet.SHM}
	bareListener.Transports = bareDialer.Transports
	return []endKind{
		{"plain TCP", (&net.Dialer{Timeout: dialer.Timeout}).Dial, new(net.ListenConfig).Listen, false},
		{"rnet without RDMA", bareDialer.Dial, bareListener.Listen, false},
		{"rnet with RDMA", dialer.Dial, listenConfig.Listen, true},
	}
}

func transportMatrix(g *guest) {
	for _, listening := range endKinds() {
		s := g.serve(listening.listen, "tcp", ":0")
		for _, dialing := range endKinds() {
			g.Logf("%s dials %s", dialing.name, listening.name)
			want := rnet.TCP
			if dialing.hasRDMA && listening.hasRDMA {
				want = rnet.RDMA
			}
			conn := g.connect(s, dialing.dial, "tcp")
			assert.Equal(g, want.String(), rnet.TransportOf(conn).String(), "fallback reason: %v", rnet.FallbackReason(conn))
			g.requireKernelHolds(conn)
			g.requireWhole(startFlow(conn, g.Host, chunk))
		}
		g.requireNothingAccepted(s)
	}
}

// requireKernelHolds finds the TCP connection that has conn's addresses, whatever its transport.
func (g *guest) requireKernelHolds(conn net.Conn) {
	g.Helper()
	sockets := g.Command("ss -Htn state established sport = :" + portOf(conn.LocalAddr().String()) + " dport = :" + portOf(conn.RemoteAddr().String()))
	assert.NotEmpty(g, sockets, "ss does not list %v to %v", conn.LocalAddr(), conn.RemoteAddr())
	g.Meet("listed")
}

func (g *guest) requireNothingAccepted(s service) {
	g.Helper()
	g.Meet("dialed")
	if g.Host == server {
		_, err := s.accept(200 * time.Millisecond)
		require.ErrorIs(g, err, os.ErrDeadlineExceeded, "the listener accepted a connection too many")
	}
}

// requireUnreachable dials by both networks that could lead to the adapter.
func (g *guest) requireUnreachable(s service) {
	g.Helper()
	if g.Host == client {
		for _, network := range []string{"tcp", "rdma"} {
			conn, err := rnet.DialTimeout(network, s.address, 2*time.Second)
			if g.Logf("network %s: %v", network, err); !assert.Error(g, err, "reached over network %s", network) {
				_ = conn.Close()
			}
		}
	}
	g.requireNothingAccepted(s)
}

func blockedPort(g *guest) {
	s := g.serve(listenConfig.Listen, "tcp", ":0")
	conn := g.connect(s, dialer.Dial, "tcp")
	require.Equal(g, "rdma", rnet.TransportOf(conn).String(), "before the block: %v", rnet.FallbackReason(conn))
	if g.Host == server {
		g.Change("nft add table ip block ; add chain ip block arriving { type filter hook input priority 0 ; } ; "+
			"add rule ip block arriving tcp dport "+portOf(s.ln.Addr().String())+" drop", "nft delete table ip block")
	}
	g.Meet("blocked")
	g.requireUnreachable(s)
}

// loopbackListener matters since the connection manager takes loopback for a
// wildcard.
func loopbackListener(g *guest) {
	for _, network := range []string{"tcp", "rdma"} {
		g.requireUnreachable(g.serve(listenConfig.Listen, network, "127.0.0.1:0"))
	}
}
