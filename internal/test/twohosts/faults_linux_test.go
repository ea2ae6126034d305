package twohosts

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
	"github.com/rsock-go/rnet/internal/test/twohosts/lockstep"
)

// Times to notice run from the meeting before a fault, so they include the
// start of the command that makes it.

// briefly is well within the seven seconds that a send is retried for.
const briefly = time.Second

const (
	removeDevice = "rdma link delete rxe0"
	addDevice    = "rdma link add rxe0 type rxe netdev rd0"
)

func (g *guest) pair(network string) (service, net.Conn) {
	g.Helper()
	s := g.serve(listenConfig.Listen, network, ownAnyPort())
	return s, g.connect(s, dialer.Dial, network)
}

// addNetem must come before any traffic. Swapping a qdisc refuses packets for a
// moment, and Soft-RoCE fails a QP whose packet is refused.
func (g *guest) addNetem() {
	g.Helper()
	g.Change("tc qdisc add dev rd0 root netem", "tc qdisc del dev rd0 root")
	g.Meet("netem")
}

// impair sets what netem does to the packets that this guest sends.
func (g *guest) impair(how string) {
	g.Helper()
	g.Command("tc qdisc change dev rd0 root netem " + how)
}

// linkDown's repair makes the device anew. When its interface is set down,
// Soft-RoCE fails every QP, the connection manager's own too, for good.
func (g *guest) linkDown() (restore func()) {
	g.Helper()
	return g.Change("ip link set rd0 down", "ip link set rd0 up", removeDevice, addDevice)
}

func lossDelayReordering(g *guest) {
	g.addNetem()
	_, conn := g.pair("rdma")
	g.Meet("connected")
	g.impair("loss 2% delay 2ms reorder 2%")
	g.Meet("impaired")
	start := time.Now()
	// Over 500 packets each way, so that some are lost.
	g.requireWhole(startFlow(conn, g.Host, 2<<20))
	report := g.Command("tc -s qdisc show dev rd0")
	g.Logf("2 MiB each way in %v\n%s", time.Since(start).Round(time.Millisecond), report)
	require.NotContains(g, report, "(dropped 0,", "netem dropped nothing")
}

// cablePulledBriefly loses every packet while the link stays up.
func cablePulledBriefly(g *guest) {
	g.addNetem()
	_, conn := g.pair("rdma")
	f := g.busyFlow(conn)
	if g.Host == server {
		g.impair("loss 100%")
		time.Sleep(briefly)
		g.impair("loss 0%")
	}
	g.Meet("repaired")
	g.awaitTraffic(f)
	g.Meet("resumed")
	f.stop.Store(true)
	g.requireWhole(f)
}

// linkDownBriefly allows either outcome, since it is the device that decides.
func linkDownBriefly(g *guest) {
	s, conn := g.pair("rdma")
	f, start := g.busyFlow(conn), time.Now()
	if g.Host == server {
		restore := g.linkDown()
		time.Sleep(briefly)
		restore()
	}
	g.Meet("up")
	f.stop.Store(true)
	if g.settle(f) {
		g.Logf("the connection survived: %v", f)
	} else {
		g.Logf("NOTICED %s, guest %d, after %v: %v", g.Name(), g.Host, f.ended.Sub(start).Round(10*time.Millisecond), f)
	}
	g.requireServes(s)
}

func linkDownForGood(g *guest) {
	s, conn := g.pair("rdma")
	f, start := g.busyFlow(conn), time.Now()
	restore := func() {}
	if g.Host == server {
		restore = g.linkDown()
	}
	g.requireBroken(f, start)
	g.Meet("noticed")
	restore()
	g.requireServes(s)
}

func deviceRemoved(g *guest) {
	exact, conn := g.pair("rdma")
	wildcard := g.serve(listenConfig.Listen, "rdma", ":0")
	f, start := g.busyFlow(conn), time.Now()
	restore := func() {}
	if g.Host == server {
		restore = g.Change(removeDevice, addDevice)
		g.Logf("the removal took %v", time.Since(start).Round(time.Millisecond))
	}
	g.requireBroken(f, start)
	g.Meet("noticed")
	restore()
	g.requireServes(exact)
	g.requireServes(wildcard)
}

// deviceRemovedUnderTCP has TCP on the link that loses its device.
func deviceRemovedUnderTCP(g *guest) {
	_, conn := g.pair("tcp")
	f := g.busyFlow(conn)
	g.awaitCarrier(conn, rnet.RDMA)
	restore := func() {}
	if g.Host == server {
		restore = g.Change(removeDevice, addDevice)
	}
	g.awaitCarrier(conn, rnet.TCP)
	g.awaitTraffic(f)
	g.Meet("moved")
	restore()
	g.awaitCarrier(conn, rnet.RDMA)
	g.awaitTraffic(f)
	g.Meet("back")
	f.stop.Store(true)
	g.requireWhole(f)
}

// awaitCarrier returns once both guests' writes take that transport.
func (g *guest) awaitCarrier(conn net.Conn, want rnet.Transport) {
	g.Helper()
	for start := time.Now(); ; time.Sleep(25 * time.Millisecond) {
		stats, _ := rnet.StatsOf(conn)
		if stats.Carrier == want.String() && rnet.TransportOf(conn) == want {
			break
		}
		require.Less(g, time.Since(start), testbed.Patience/2, "not on %v (%v): %+v", want, rnet.FallbackReason(conn), stats)
	}
	g.Meet("carrier")
}

// guestVanishes cuts the server off without a word, and lets it power down.
func guestVanishes(g *guest) {
	_, conn := g.pair("rdma")
	g.Meet("connected")
	if g.Host == server {
		g.Command("tc qdisc add dev rd0 root netem loss 100%")
		g.Tell("gone", "")
		require.NoError(g, conn.(rnet.Conn).SetLinger(0))
		return
	}
	g.Hear("gone")
	start := time.Now()
	require.NoError(g, conn.SetReadDeadline(start.Add(testbed.Patience)))
	_, err := conn.Read(make([]byte, 1))
	g.logNoticed(time.Since(start), err)
}

// victimVariable makes the test binary dial "NETWORK ADDRESS", or in the server's
// guest listen there, and keep up traffic until it is killed.
const victimVariable = "RNET_TEST_VICTIM"

func playVictim(network, address string) {
	must := func(err error) {
		if err != nil {
			fmt.Fprintln(os.Stderr, "victim:", err)
			os.Exit(1)
		}
	}
	var conn net.Conn
	var err error
	if lockstep.OwnHost() == client {
		conn, err = dialer.Dial(network, address)
	} else {
		ln, listenErr := rnet.Listen(network, address)
		must(listenErr)
		fmt.Println(portOf(ln.Addr().String()))
		conn, err = ln.Accept()
	}
	must(err)
	f := startFlow(conn, lockstep.OwnHost(), endless)
	<-f.done
	must(fmt.Errorf("traffic ended before the kill: %v", f))
}

func (g *guest) startVictim(network, address string) (*exec.Cmd, io.Reader) {
	self, err := os.Executable()
	require.NoError(g, err)
	cmd := exec.CommandContext(g.Context(), self)
	cmd.Env, cmd.Stderr = append(os.Environ(), victimVariable+"="+network+" "+address), os.Stderr
	output, err := cmd.StdoutPipe()
	require.NoError(g, err)
	require.NoError(g, cmd.Start())
	return cmd, output
}

func killed(g *guest, victimHost int, network string) {
	if g.Host != victimHost {
		_, conn := g.pair(network)
		f := g.busyFlow(conn)
		start := time.Now()
		g.Tell("timing", "")
		if network == "rdma" {
			g.requireBroken(f, start)
		} else {
			g.requireEnded(f, start)
		}
		return
	}
	var victim *exec.Cmd
	if g.Host == client {
		victim, _ = g.startVictim(network, net.JoinHostPort(os.Getenv("RDMA_PEER"), g.Hear("port")))
	} else {
		var output io.Reader
		victim, output = g.startVictim(network, ownAnyPort())
		port, err := bufio.NewReader(output).ReadString('\n')
		require.NoError(g, err, "the victim did not listen")
		g.Tell("port", strings.TrimSpace(port))
	}
	g.Meet("busy")
	g.Hear("timing")
	require.NoError(g, victim.Process.Kill())
	require.EqualError(g, victim.Wait(), "signal: killed")
}
