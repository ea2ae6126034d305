//go:build programs && linux

package unedited

import (
	"bytes"
	"io"
	"net"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/test/testbed"
	"github.com/rsock-go/rnet/internal/test/twohosts/lockstep"
)

// A rehearsal has two processes on loopback in place of the guests. Their paths are on
// shm, and no adapter is removed.
var rehearsal = os.Getenv("RNET_TEST_REHEARSAL") != ""

// guestPatience bounds a wait for what must happen. The other guest waits longer for this one.
const guestPatience = 40 * time.Second

func TestGuests(t *testing.T) {
	if !lockstep.InGuest() {
		t.Skip("runs in the guests of lab/test-nats")
	}
	t.Run("Removal", func(t *testing.T) { removal(lockstep.Start(t)) })
	for _, ending := range []string{"return", "exit"} {
		t.Run("LastWords-"+ending, func(t *testing.T) { lastWords(lockstep.Start(t), ending) })
	}
}

func startChild(g *lockstep.Guest, program string, args ...string) *child.Process {
	cmd := newCluster(g.T, withRnet).command(program, args...)
	cmd.Stderr = os.Stderr
	process, err := child.Start(cmd)
	require.NoError(g, err)
	return process
}

// removal takes the adapter from the server's guest, and then from the client's.
func removal(g *lockstep.Guest) {
	// w is nil in the server's guest.
	var w *witness
	if g.Host == lockstep.Server {
		c, host := newCluster(g.T, withRnet), os.Getenv("RDMA_IP")
		c.serve(net.JoinHostPort(host, "4222"), "nats-server", "--addr "+host+" --port 4222")
		c.awaitListeners()
		g.Tell("address", c.addresses[0])
	} else {
		w = &witness{g, startChild(g, "natswitness", g.Hear("address"))}
		w.connect()
	}
	phase := func(name string, met func(shareOnTCP float64) bool) {
		if w != nil {
			w.await(name, met)
		}
		g.Meet("phase")
	}
	phase("on RDMA at first", onPath)
	for _, host := range []int{lockstep.Server, lockstep.Client} {
		putBack := func() {}
		if g.Host == host && !rehearsal {
			putBack = g.Change("rdma link delete rxe0", "rdma link add rxe0 type rxe netdev rd0")
		}
		g.Meet("removed")
		phase("on TCP while guest "+strconv.Itoa(host)+" has no adapter", func(share float64) bool { return share > 1-mostOnTCP || rehearsal })
		putBack()
		g.Meet("put back")
		phase("on RDMA after its return", onPath)
	}
	if w != nil {
		messages := w.ask("count").Messages
		require.NoError(g, w.Close(), "the witness's own line says why")
		g.Logf("REPORT over %d messages arrived once and in order, on the same two connections", messages-1)
	}
	g.Meet("done")
}

func onPath(shareOnTCP float64) bool { return shareOnTCP < mostOnTCP }

// A witness is the program natswitness, which exits at the first wrong message or lost connection.
type witness struct {
	g *lockstep.Guest
	*child.Process
}

type counts struct{ Messages, Payload, TCP uint64 }

func (w *witness) ask(command string) counts {
	require.NoError(w.g, child.Send(w.Channel, command), "the witness's own line says why")
	answer, err := child.Receive[counts](w.Channel)
	require.NoError(w.g, err, "the witness's own line says why")
	return answer
}

// sample returns TCP's share of the next 8 MiB.
func (w *witness) sample() float64 {
	first := w.ask("count")
	for start := time.Now(); time.Since(start) < guestPatience; {
		time.Sleep(200 * time.Millisecond)
		if now := w.ask("count"); now.Payload-first.Payload >= 8<<20 {
			return float64(now.TCP-first.TCP) / float64(now.Payload-first.Payload)
		}
	}
	w.g.Fatalf("the messages have stopped or crawl: from %+v to %+v in %v", first, w.ask("count"), guestPatience)
	return 0
}

// connect may need a second try: a dial gives a new host 300 ms to answer on RDMA, and an
// emulated one can take longer. Dials after its answer wait in full.
func (w *witness) connect() {
	for try := 1; try <= 4; try++ {
		w.ask("connect")
		share := w.sample()
		w.g.Logf("REPORT connections of try %d: %.1f%% on TCP", try, 100*share)
		if onPath(share) {
			return
		}
	}
}

func (w *witness) await(what string, met func(shareOnTCP float64) bool) {
	var shares []float64
	for start := time.Now(); time.Since(start) < guestPatience; {
		share := w.sample()
		if met(share) {
			w.g.Logf("REPORT %s: %.1f%% of 8 MiB on TCP, by %v", what, 100*share, time.Since(start).Round(100*time.Millisecond))
			return
		}
		shares = append(shares, share)
	}
	w.g.Fatalf("not %s after %v. TCP's share of each 8 MiB: %.2f", what, guestPatience, shares)
}

// lastWords reads with the library, which can say what carried the bytes.
func lastWords(g *lockstep.Guest, ending string) {
	const size = 8 << 20
	if g.Host == lockstep.Server {
		writer := startChild(g, "lastwords", ending, os.Getenv("RDMA_IP"), strconv.Itoa(size))
		address, err := child.Receive[string](writer.Channel)
		require.NoError(g, err, "the writer's own line says why")
		g.Tell("address", address)
		g.Hear("read")
		require.NoError(g, writer.Close(), "the writer's own line says why")
		return
	}
	dialer := rnet.Dialer{Timeout: guestPatience, NegotiationTimeout: guestPatience / 4}
	conn, err := dialer.Dial("tcp", g.Hear("address"))
	require.NoError(g, err)
	defer conn.Close()
	require.NotEqual(g, rnet.TCP, rnet.TransportOf(conn), "%v", rnet.FallbackReason(conn))
	require.NoError(g, conn.SetDeadline(time.Now().Add(guestPatience)))
	awaitEchoOnPath(g, conn)

	_, err = conn.Write([]byte{0})
	require.NoError(g, err)
	got, err := io.ReadAll(conn)
	stats, _ := rnet.StatsOf(conn)
	g.Logf("REPORT %s without Close: %d of %d bytes, %d of them over TCP, and then error %v", ending, len(got), size, stats.TCPBytesReceived, err)
	assert.NoError(g, err, "no clean EOF")
	assert.True(g, bytes.Equal(testbed.Bytes(0, size), got), "wrong bytes")
	assert.Less(g, stats.TCPBytesReceived, uint64(size/2), "too little took the path to say anything about it")
	g.Tell("read", "")
}

func awaitEchoOnPath(g *lockstep.Guest, conn net.Conn) {
	for ping := []byte{1}; ; {
		before, _ := rnet.StatsOf(conn)
		_, err := conn.Write(ping)
		if err == nil {
			_, err = io.ReadFull(conn, ping)
		}
		require.NoError(g, err, "the writer never took its path: %+v", before)
		if after, _ := rnet.StatsOf(conn); after.TCPBytesReceived == before.TCPBytesReceived {
			return
		}
	}
}
