package negotiate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/anchor"
)

// An outage strikes a node's first port, and ends with repair.
type outage struct{ strike, repair func(node) }

func inject(fault ibv.EventType) func(node) {
	return func(n node) { n.adapter.Inject(n.addrs[0], fault) }
}

var outages = map[string]outage{
	"removal":   {inject(ibv.EventDeviceRemoved), func(n node) { n.adapter.RestoreDevice(n.addrs[0]) }},
	"port down": {inject(ibv.EventPortDown), inject(ibv.EventPortUp)},
	"silence":   {func(n node) { n.adapter.Silence(n.addrs[0], true) }, func(n node) { n.adapter.Silence(n.addrs[0], false) }},
}

// sideBySide runs subtests that mostly wait for timers all at once, whatever -parallel says.
func sideBySide(t *testing.T) (run func(name string, body func(t *testing.T)), wait func()) {
	var running sync.WaitGroup
	return func(name string, body func(*testing.T)) { running.Go(func() { t.Run(name, body) }) }, running.Wait
}

func TestPathReturnsAfterAnOutage(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	for name, o := range outages {
		for _, end := range eitherEnd {
			for _, listening := range []bool{true, false} {
				run(fmt.Sprint(name, " at the ", end, ", listening ", listening), func(t *testing.T) {
					c := newCluster(t, ibvtest.Config{RetryTimeout: time.Second})
					l := newLink(c.node(1), c.node(1))
					e := l.dial()
					if !listening {
						require.NoError(t, l.ln.Close())
					}
					for range 2 {
						e.awaitCarrier(RDMA)
						o.strike(l.ends()[end])
						e.awaitCarrier(TCP)
						e.until(func() bool { return TransportOf(e.client) == TCP })
						o.repair(l.ends()[end])
					}
					e.awaitCarrier(RDMA)
					e.finish()
				})
			}
		}
	}
}

func TestDialAmidAnOutageGetsItsPathLater(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	for name, o := range outages {
		for _, end := range eitherEnd {
			run(name+" at the "+end, func(t *testing.T) {
				c := newCluster(t, ibvtest.Config{RetryTimeout: time.Second})
				l := newLink(c.node(1), c.node(1))
				l.dial().finish()
				o.strike(l.ends()[end])
				e := l.dial()
				requireTransport(t, TCP, e.client)
				e.exchange()
				o.repair(l.ends()[end])
				e.awaitCarrier(RDMA)
				e.finish()

				next := l.dial()
				next.awaitCarrier(RDMA)
				next.finish()
			})
		}
	}
}

func TestPathReturnsAfterItsQueuePairFails(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	for _, end := range eitherEnd {
		run(end, func(t *testing.T) {
			c := newCluster(t, ibvtest.Config{})
			l := newLink(c.node(1), c.node(1))
			e := l.dial()
			for round := range 3 {
				if e.awaitCarrier(RDMA); round == 1 {
					require.NoError(t, l.ln.Close())
				}
				inject(ibv.EventQPError)(l.ends()[end])
				e.awaitCarrier(TCP)
			}
			e.awaitCarrier(RDMA)
			e.finish()
		})
	}
}

func TestSecondPortServesWhileTheFirstStaysDead(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	for name, o := range outages {
		for _, end := range eitherEnd {
			for ports := 1; ports <= 2; ports++ {
				if name == "removal" && ports == 2 {
					continue // it would take both
				}
				run(fmt.Sprint(name, " at the ", end, ", ports ", ports), func(t *testing.T) {
					c := newCluster(t, ibvtest.Config{Ports: ports, RetryTimeout: time.Second})
					l := newLink(c.node(2), c.node(2))
					e := l.dial()
					e.awaitCarrier(RDMA)
					conn := map[string]net.Conn{"client": e.client, "server": e.server}[end]
					first := portOf(conn)
					o.strike(l.ends()[end])
					e.until(func() bool { return portOf(conn) != first && TransportOf(conn) == RDMA })
					e.awaitCarrier(RDMA)
					e.finish()
				})
			}
		}
	}
}

// portOf names the device and port of a connection's newest path.
func portOf(conn net.Conn) string {
	stats := statsOf(conn)
	return fmt.Sprint(stats.Device, "/", stats.Port)
}

// breakLinks shuts down the socket of each of this process's shm links, and counts them.
func breakLinks(t *testing.T) (broken int) {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if kind, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); kind != unix.SOCK_SEQPACKET {
			continue
		}
		listens, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if listens == 0 && err == nil && int(peer.Pid) == os.Getpid() && unix.Shutdown(fd, unix.SHUT_RDWR) == nil {
			broken++
		}
	}
	return broken
}

func TestPathReturnsAfterEveryBreakOfTheLink(t *testing.T) {
	client, server := newProcess(t, HostConfig{SHM: newSHM(t)}), newProcess(t, HostConfig{SHM: newSHM(t)})
	ln := server.listen(ListenConfig{})
	e := client.dialEcho(ln, patient)
	for round := range 3 * maxPathsAtOnce {
		if e.awaitCarrier(SHM); round == maxPathsAtOnce {
			require.NoError(t, ln.Close())
		}
		client.breakPaths(SHM)
	}
	e.awaitCarrier(SHM)
	e.finish()
}

// maxPathsAtOnce is what package anchor allows, so that more breaks show that it forgets old paths.
const maxPathsAtOnce = 4

func TestManyConnectionsDoNotReturnAtOnce(t *testing.T) {
	c := newCluster(t, ibvtest.Config{})
	client, server := c.node(1), c.node(1)
	var failed atomic.Bool
	var held atomic.Int32
	gate := make(chan struct{})
	open := sync.OnceFunc(func() { close(gate) })
	client.process = newProcess(t, HostConfig{RDMA: watchedProvider{client.adapter, func() {
		if failed.Load() && client.pairs.proven(pair{client.addrs[0], server.addrs[0]}) {
			held.Add(1)
			<-gate
		}
	}, func() {}}})
	defer open()
	l := newLink(client, server)
	echoes := make([]echo, 5*maxJoins)
	for i := range echoes {
		echoes[i] = l.dial()
	}
	failed.Store(true)
	inject(ibv.EventQPError)(client)

	// One tries the pair first, and then the rest come a few at a time.
	require.Eventually(t, func() bool { return held.Load() >= maxJoins && client.waitingKeepers.Load() == 0 }, patience, time.Millisecond)
	assert.EqualValues(t, maxJoins, held.Load())
	open()
	for _, e := range echoes {
		e.awaitCarrier(RDMA)
		e.finish()
	}
}

// separateRails is an adapter from whose ports only their own subnets can be reached.
type separateRails struct{ *ibvtest.Host }

func (r separateRails) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	if from := opts.Source.Addr(); from.IsValid() && !netip.PrefixFrom(from, 24).Contains(dst.Addr()) {
		return nil, syscall.EHOSTUNREACH
	}
	return r.Host.Resolve(ctx, dst, opts)
}

// slowJoins is an adapter whose later paths take long enough to overlap.
type slowJoins struct {
	*ibvtest.Host
	listener net.Listener
}

func (s slowJoins) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	if dst.Port() != addrPortOf(s.listener.Addr()).Port() {
		time.Sleep(150 * time.Millisecond)
	}
	return s.Host.Resolve(ctx, dst, opts)
}

// requireSpread requires that connections come to rest evenly on these ports of each end, and on no others.
func (l link) requireSpread(t *testing.T, clientPorts, serverPorts []string) {
	echoes := make([]echo, 12)
	for i := range echoes {
		echoes[i] = l.dial()
	}
	even := func(counts map[string]int, ports []string) bool {
		return len(counts) == len(ports) && !slices.ContainsFunc(ports, func(port string) bool { return counts[port] < len(echoes)/len(ports)-2 })
	}
	for deadline := time.Now().Add(patience / 2); ; {
		atRest := l.client.waitingKeepers.Load() == 0 && len(l.client.pairs.joinsTo(l.server.addrs[0])) == 0
		clients, servers := map[string]int{}, map[string]int{}
		for _, e := range echoes {
			e.awaitCarrier(RDMA)
			clients[portOf(e.client)]++
			servers[portOf(e.server)]++
		}
		if atRest && even(clients, clientPorts) && even(servers, serverPorts) {
			break
		}
		require.True(t, time.Now().Before(deadline), "clients on %v, servers on %v", clients, servers)
	}
	for _, e := range echoes {
		e.finish()
	}
	require.Eventually(t, func() bool {
		l.client.pairs.mu.Lock()
		defer l.client.pairs.mu.Unlock()
		return len(l.client.pairs.load) == 0
	}, patience, time.Millisecond)
}

func TestConnectionsSpreadOverThePairsThatWork(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	devices, ports, first := []string{"sim0/1", "sim1/1"}, []string{"sim0/1", "sim0/2"}, []string{"sim0/1"}
	for name, c := range map[string]struct {
		ports            int
		separate, slow   bool
		dial, listen     ibv.Path
		local            net.Addr
		clients, servers []string
	}{
		"two adapters":            {clients: devices, servers: devices},
		"two ports":               {ports: 2, clients: ports, servers: ports},
		"rails that do not cross": {separate: true, clients: devices, servers: devices},
		"the dialer's Device":     {dial: ibv.Path{Device: "sim0"}, clients: first, servers: devices},
		"slow joins":              {slow: true, dial: ibv.Path{Device: "sim0"}, clients: first, servers: devices},
		"the dialer's Port":       {ports: 2, dial: ibv.Path{Device: "sim0", Port: 1}, clients: first, servers: ports},
		"LocalAddr":               {local: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}, clients: first, servers: devices},
		"the listener's Device":   {listen: ibv.Path{Device: "sim0"}, clients: devices, servers: first},
		"the listener's Port":     {ports: 2, listen: ibv.Path{Device: "sim0", Port: 1}, clients: ports, servers: first},
		"one of separate rails":   {separate: true, listen: ibv.Path{Device: "sim0"}, clients: first, servers: first},
	} {
		run(name, func(t *testing.T) {
			hosts := newCluster(t, ibvtest.Config{Ports: c.ports})
			client, server := hosts.node(2), hosts.node(2)
			if c.separate {
				client.process = newProcess(t, HostConfig{RDMA: separateRails{client.adapter}})
			}
			dial, listen := patient, ListenConfig{Options: between(client, server)}
			dial.Options = listen.Options
			dial.Stream.Path, dial.Net.LocalAddr, listen.Stream.Path = c.dial, c.local, c.listen
			ln := server.listen(listen)
			if c.slow {
				client.process = newProcess(t, HostConfig{RDMA: slowJoins{client.adapter, ln}})
			}
			link{client, server, ln, dial}.requireSpread(t, c.clients, c.servers)
		})
	}
}

func TestIdleConnectionsGiveWayToBusyOnes(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	for name, cfg := range shortages {
		for _, end := range eitherEnd {
			run(name+" at the "+end, func(t *testing.T) {
				c := newCluster(t, cfg)
				// The hub has twice as many connections as either of its peers.
				hub := c.node(1)
				links := []link{newLink(hub, c.node(1)), newLink(hub, c.node(1))}
				if end == "server" {
					links = []link{newLink(c.node(1), hub), newLink(c.node(1), hub)}
				}
				// Those that have a path stay busy, until one finds no room.
				var echoes []echo
				for len(echoes) == 0 || TransportOf(echoes[len(echoes)-1].client) == RDMA {
					require.Less(t, len(echoes), 100, "nothing is scarce")
					for _, e := range echoes {
						e.exchange()
					}
					echoes = append(echoes, links[len(echoes)%2].dial())
				}
				require.True(t, lacksRoom(FallbackOf(echoes[len(echoes)-1].client)))
				echoes[len(echoes)-1].awaitCarrier(RDMA)
				var yielded int
				require.Eventually(t, func() bool {
					yielded = slices.IndexFunc(echoes, func(e echo) bool {
						why := FallbackOf(e.client)
						return why != nil && errors.Is(why, anchor.ErrYielded)
					})
					return yielded >= 0
				}, patience, time.Millisecond)
				echoes[yielded].awaitCarrier(RDMA)
				for _, e := range echoes {
					e.finish()
				}
			})
		}
	}
}
