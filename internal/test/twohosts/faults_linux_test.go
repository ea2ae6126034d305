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
)

// Times to notice run from the meeting before a fault, so they include the
// start of the command that makes it.

// briefly is well within the seven seconds that a send is retried for.
const briefly = time.Second

const (
	removeDevice = "rdma link delete rxe0"
	addDevice    = "rdma link add rxe0 type rxe netdev rd0"
)

func (g *guest) rdmaPair() (service, net.Conn) {
	g.Helper()
	s := g.serve(listenConfig.Listen, "rdma", ownAnyPort())
	return s, g.connect(s, dialer.Dial, "rdma")
}

// addNetem must come before any traffic. Swapping a qdisc refuses packets for a
// moment, and Soft-RoCE fails a QP whose packet is refused.
func (g *guest) addNetem() {
	g.Helper()
	g.change("tc qdisc add dev rd0 root netem", "tc qdisc del dev rd0 root")
	g.meet("netem")
}

// impair sets what netem does to the packets that this guest sends.
func (g *guest) impair(how string) {
	g.Helper()
	g.run("tc qdisc change dev rd0 root netem " + how)
}

// linkDown's repair makes the device anew. When its interface is set down,
// Soft-RoCE fails every QP, the connection manager's own too, for good.
func (g *guest) linkDown() (restore func()) {
	g.Helper()
	return g.change("ip link set rd0 down", "ip link set rd0 up", removeDevice, addDevice)
}

func lossDelayReordering(g *guest) {
	g.addNetem()
	_, conn := g.rdmaPair()
	g.meet("connected")
	g.impair("loss 2% delay 2ms reorder 2%")
	g.meet("impaired")
	start := time.Now()
	// Over 500 packets each way, so that some are lost.
	g.requireWhole(startFlow(conn, g.host, 2<<20))
	report := g.run("tc -s qdisc show dev rd0")
	g.Logf("2 MiB each way in %v\n%s", time.Since(start).Round(time.Millisecond), report)
	require.NotContains(g, report, "(dropped 0,", "netem dropped nothing")
}

// cablePulledBriefly loses every packet while the link stays up.
func cablePulledBriefly(g *guest) {
	g.addNetem()
	_, conn := g.rdmaPair()
	f := g.busyFlow(conn)
	if g.host == server {
		g.impair("loss 100%")
		time.Sleep(briefly)
		g.impair("loss 0%")
	}
	g.meet("repaired")
	g.awaitTraffic(f)
	g.meet("resumed")
	f.stop.Store(true)
	g.requireWhole(f)
}

// linkDownBriefly allows either outcome, since it is the device that decides.
func linkDownBriefly(g *guest) {
	s, conn := g.rdmaPair()
	f, start := g.busyFlow(conn), time.Now()
	if g.host == server {
		restore := g.linkDown()
		time.Sleep(briefly)
		restore()
	}
	g.meet("up")
	f.stop.Store(true)
	if g.settle(f) {
		g.Logf("the connection survived: %v", f)
	} else {
		g.Logf("NOTICED %s, guest %d, after %v: %v", g.Name(), g.host, f.ended.Sub(start).Round(10*time.Millisecond), f)
	}
	g.requireServes(s)
}

func linkDownForGood(g *guest) {
	s, conn := g.rdmaPair()
	f, start := g.busyFlow(conn), time.Now()
	restore := func() {}
	if g.host == server {
		restore = g.linkDown()
	}
	g.requireBroken(f, start)
	g.meet("noticed")
	restore()
	g.requireServes(s)
}

func deviceRemoved(g *guest) {
	exact, conn := g.rdmaPair()
	wildcard := g.serve(listenConfig.Listen, "rdma", ":0")
	f, start := g.busyFlow(conn), time.Now()
	restore := func() {}
	if g.host == server {
		restore = g.change(removeDevice, addDevice)
		g.Logf("the removal took %v", time.Since(start).Round(time.Millisecond))
	}
	g.requireBroken(f, start)
	g.meet("noticed")
	restore()
	g.requireServes(exact)
	g.requireServes(wildcard)
}

// guestVanishes cuts the server off without a word, and lets it power down.
func guestVanishes(g *guest) {
	_, conn := g.rdmaPair()
	g.meet("connected")
	if g.host == server {
		g.run("tc qdisc add dev rd0 root netem loss 100%")
		g.tell("gone", "")
		require.NoError(g, conn.(rnet.Conn).SetLinger(0))
		return
	}
	g.hear("gone")
	start := time.Now()
	require.NoError(g, conn.SetReadDeadline(start.Add(testbed.Patience)))
	_, err := conn.Read(make([]byte, 1))
	g.logNoticed(time.Since(start), err)
}

// victimVariable makes the test binary dial that address, or in the server's
// guest listen on it, and keep up traffic until it is killed.
const victimVariable = "RNET_TEST_VICTIM"

func playVictim(address string) {
	must := func(err error) {
		if err != nil {
			fmt.Fprintln(os.Stderr, "victim:", err)
			os.Exit(1)
		}
	}
	var conn net.Conn
	var err error
	if ownHost() == client {
		conn, err = dialer.Dial("rdma", address)
	} else {
		ln, listenErr := rnet.Listen("rdma", address)
		must(listenErr)
		fmt.Println(portOf(ln.Addr().String()))
		conn, err = ln.Accept()
	}
	must(err)
	f := startFlow(conn, ownHost(), endless)
	<-f.done
	must(fmt.Errorf("traffic ended before the kill: %v", f))
}

func (g *guest) startVictim(address string) (*exec.Cmd, io.Reader) {
	self, err := os.Executable()
	require.NoError(g, err)
	cmd := exec.CommandContext(g.Context(), self)
	cmd.Env, cmd.Stderr = append(os.Environ(), victimVariable+"="+address), os.Stderr
	output, err := cmd.StdoutPipe()
	require.NoError(g, err)
	require.NoError(g, cmd.Start())
	return cmd, output
}

func killed(g *guest, victimHost int) {
	if g.host != victimHost {
		_, conn := g.rdmaPair()
		f := g.busyFlow(conn)
		start := time.Now()
		g.tell("timing", "")
		g.requireBroken(f, start)
		return
	}
	var victim *exec.Cmd
	if g.host == client {
		victim, _ = g.startVictim(net.JoinHostPort(os.Getenv("RDMA_PEER"), g.hear("port")))
	} else {
		var output io.Reader
		victim, output = g.startVictim(ownAnyPort())
		port, err := bufio.NewReader(output).ReadString('\n')
		require.NoError(g, err, "the victim did not listen")
		g.tell("port", strings.TrimSpace(port))
	}
	g.meet("busy")
	g.hear("timing")
	require.NoError(g, victim.Process.Kill())
	require.EqualError(g, victim.Wait(), "signal: killed")
}
