package survive

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

const (
	loadsPerProtocol = 2
	// poll is how often the connections are looked at.
	poll = 100 * time.Millisecond
)

// traffic is every protocol's connections between the guests' addresses on mgmt.
type traffic struct {
	g *guest
	// loads is empty in the server.
	loads    []*load
	running  sync.WaitGroup
	stopping chan struct{}

	mu sync.Mutex
	// ends has an entry for each dial or accept. That of a failed dial has no conn.
	ends []end
}

type end struct {
	name string
	conn net.Conn
}

func (t *traffic) add(name string, conn net.Conn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.ends = append(t.ends, end{name, conn})
}

type countingListener struct {
	net.Listener
	*traffic
	name string
}

func (l countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.add(l.name, conn)
	}
	return conn, err
}

// startTraffic returns once every connection is on its path in both guests.
func (g *guest) startTraffic() *traffic {
	g.Helper()
	t := &traffic{g: g, stopping: make(chan struct{})}
	defer g.warmUp()()
	g.Cleanup(t.close)
	for _, p := range protocols {
		if g.Host == server {
			go p.serve(countingListener{g.listen(os.Getenv("MGMT_IP")), t, p.name})
			continue
		}
		address := g.Hear("address")
		for range loadsPerProtocol {
			l := &load{traffic: t, name: p.name, address: address, seed: uint64(len(t.loads)) << 32}
			t.loads = append(t.loads, l)
			t.running.Go(func() { l.end(p.run(l)) })
			t.await("a first exchange of "+p.name, func() bool {
				exchanges, _ := l.progress()
				return exchanges > 0
			})
		}
	}
	g.Meet("dialed")
	t.awaitAll("start on its path", onPath)
	g.Meet("started")
	return t
}

// warmUp has both guests open their devices, which under emulation can outlast a dial's wait.
func (g *guest) warmUp() (release func()) {
	g.Helper()
	if g.Host == server {
		go echoAll(g.listen(os.Getenv("MGMT_IP")))
		return func() {}
	}
	conn, err := patientDialer.Dial("tcp", g.Hear("address"))
	require.NoError(g, err)
	g.Cleanup(func() { _ = conn.Close() })
	require.Equal(g, pathTransport().String(), rnet.TransportOf(conn).String(), "the first dial: %v", rnet.FallbackReason(conn))
	return func() { _ = conn.Close() }
}

var patientDialer = rnet.Dialer{FabricAddr: fabricAddr, Timeout: patience, NegotiationTimeout: patience / 3}

// finish lets the last exchanges end, and checks them.
func (t *traffic) finish() {
	t.g.Helper()
	close(t.stopping)
	_ = testbed.Await(t.g, testbed.Go(func() error {
		t.running.Wait()
		return nil
	}))
	t.requireSound()
	t.g.Meet("stopped")
	if t.g.Host == client {
		var exchanges int
		for _, l := range t.loads {
			n, _ := l.progress()
			exchanges += n
		}
		var all, onTCP, moves uint64
		states := t.states()
		for _, s := range states {
			all, onTCP, moves = all+s.BytesSent+s.BytesReceived, onTCP+s.TCPBytesSent+s.TCPBytesReceived, moves+s.Moves
		}
		t.g.report("%s: %d dials for %d connections, %d checked exchanges, %d KiB, of which TCP carried %d, and %d moves by the client",
			t.g.Name(), len(states), len(t.loads), exchanges, all>>10, onTCP>>10, moves)
	}
}

func (t *traffic) close() {
	select {
	case <-t.stopping:
	default:
		close(t.stopping)
	}
	for _, s := range t.states() {
		if s.conn != nil {
			_ = s.conn.Close()
		}
	}
	t.running.Wait()
	for _, l := range t.loads {
		for _, closer := range l.closers {
			closer()
		}
	}
}

// A state is this guest's end of a connection at one moment.
type state struct {
	end
	rnet.ConnStats
	transport rnet.Transport
}

func (t *traffic) states() (states []state) {
	t.mu.Lock()
	ends := slices.Clone(t.ends)
	t.mu.Unlock()
	for _, e := range ends {
		stats, _ := rnet.StatsOf(e.conn)
		states = append(states, state{e, stats, rnet.TransportOf(e.conn)})
	}
	return states
}

func (t *traffic) String() string {
	var text strings.Builder
	for _, s := range t.states() {
		if s.conn == nil {
			fmt.Fprintf(&text, "%s: a failed dial\n", s.name)
			continue
		}
		fmt.Fprintf(&text, "%s %v>%v: transport %v, carrier %q, device %q, QP %d %v, sent %d (TCP %d), received %d (TCP %d), unread %d, %d moves (last %q), fallback: %v\n",
			s.name, s.conn.LocalAddr(), s.conn.RemoteAddr(), s.transport, s.Carrier, s.Device, s.QP, s.State,
			s.BytesSent, s.TCPBytesSent, s.BytesReceived, s.TCPBytesReceived, s.Unread, s.Moves, s.LastMove, rnet.FallbackReason(s.conn))
	}
	return text.String()
}

// requireSound ends the case after any error or reconnect.
func (t *traffic) requireSound() {
	t.g.Helper()
	for _, l := range t.loads {
		if exchanges, err := l.progress(); err != nil {
			t.g.Fatalf("%s failed after %d exchanges: %v\n%v", l.name, exchanges, err, t)
		}
	}
	t.mu.Lock()
	count := len(t.ends)
	t.mu.Unlock()
	if want := len(protocols) * loadsPerProtocol; count > want {
		t.g.Fatalf("a client has reconnected: %d connections in place of %d\n%v", count, want, t)
	}
}

func (t *traffic) await(what string, done func() bool) {
	t.g.Helper()
	for start := time.Now(); !done(); time.Sleep(poll) {
		if t.requireSound(); time.Since(start) > patience {
			t.g.Fatalf("waited %v for %s\n%v", patience, what, t)
		}
	}
	t.requireSound()
}

// A condition is what a connection has done between two states.
type condition func(before, now state) bool

func flowing(before, now state) bool {
	return now.BytesSent > before.BytesSent && now.BytesReceived > before.BytesReceived
}

func onTCP(before, now state) bool {
	return now.Carrier == "tcp" && now.TCPBytesSent > before.TCPBytesSent && now.TCPBytesReceived > before.TCPBytesReceived
}

func onPath(before, now state) bool {
	return now.transport == pathTransport() && now.Carrier == pathTransport().String() && flowing(before, now) &&
		now.TCPBytesSent == before.TCPBytesSent && now.TCPBytesReceived == before.TCPBytesReceived
}

// awaitAll returns how long it took for every connection to meet a condition at
// once. If that is over returnLimit, late describes them at the limit.
func (t *traffic) awaitAll(what string, met condition) (took time.Duration, late string) {
	t.g.Helper()
	start, before := time.Now(), t.states()
	require.Len(t.g, before, len(protocols)*loadsPerProtocol, "dials or accepts:\n%v", t)
	t.await("every connection to "+what, func() bool {
		all := true
		for i, now := range t.states()[:len(before)] {
			if met(before[i], now) {
				continue
			}
			if all = false; flowing(before[i], now) { // the wrong way: count afresh
				before[i] = now
			}
		}
		if took = time.Since(start); took > returnLimit && late == "" {
			late = t.String()
		}
		return all
	})
	return took, late
}

func (t *traffic) takePause() (longest time.Duration) {
	for _, l := range t.loads {
		longest = max(longest, l.takePause())
	}
	return longest
}

// keepUp lets the traffic run until a moment.
func (t *traffic) keepUp(until time.Time) {
	t.g.Helper()
	for ; time.Now().Before(until); time.Sleep(poll) {
		t.requireSound()
	}
}

// byDevice counts the connections that have a path.
func (t *traffic) byDevice() map[string]int {
	counts := map[string]int{}
	for _, s := range t.states() {
		if s.transport == pathTransport() {
			counts[s.Device]++
		}
	}
	return counts
}
