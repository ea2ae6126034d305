package survive

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// A process takes seconds to start under emulation, so each has many connections.
var (
	exitCount      = flag.Int("exits", 20, "how many server processes exit")
	repliesPerExit = flag.Int("replies", 50, "how many connections each of them replies on")
)

// quiet is how long the connections rest before the replies.
const quiet = 200 * time.Millisecond

// The server sends one of these with the connection's number, and the client returns
// both. lastPing says that the server's writes take the path, and that the reply is next.
const ping, lastPing = 0, 1

// reply is that of a process's nth connection: inline, one packet, or several.
func reply(n int) []byte {
	sizes := [...]int{1, 100, 1000, 16 << 10}
	return testbed.Bytes(uint64(n), sizes[n%len(sizes)])
}

// replyAndExit writes its replies back to back. Its caller exits at once.
func replyAndExit(count string) error {
	total, _ := strconv.Atoi(count)
	// One device, so that no connection is being spread at the exit.
	config := rnet.ListenConfig{FabricAddr: fabricAddr, Device: exitDevice()}
	ln, err := config.Listen(context.Background(), "tcp", net.JoinHostPort(os.Getenv("MGMT_IP"), "0"))
	if err != nil {
		return err
	}
	if err := child.Send(child.Parent(), ln.Addr().String()); err != nil {
		return err
	}
	conns, replies := make([]net.Conn, total), make([][]byte, total)
	var moving errgroup.Group
	for n := range total {
		_ = ln.(rnet.Listener).SetDeadline(time.Now().Add(patience))
		if conns[n], err = ln.Accept(); err != nil {
			return fmt.Errorf("connection %d: %w", n, err)
		}
		replies[n] = reply(n)
		moving.Go(func() error { return moveToPath(conns[n], n) })
	}
	if err := moving.Wait(); err != nil {
		return err
	}
	time.Sleep(quiet)
	for n, conn := range conns {
		if _, err := conn.Write(replies[n]); err != nil {
			return err
		}
	}
	runtime.KeepAlive(conns) // the collector would close them
	return nil
}

func exitDevice() string {
	if rehearsal {
		return ""
	}
	return links[0].device
}

func moveToPath(conn net.Conn, n int) error {
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	for message := []byte{ping, byte(n)}; ; time.Sleep(10 * time.Millisecond) {
		stats, _ := rnet.StatsOf(conn)
		if stats.Carrier == pathTransport().String() {
			message[0] = lastPing
		}
		_, err := conn.Write(message)
		if err == nil {
			_, err = io.ReadFull(conn, message)
		}
		if err != nil {
			return fmt.Errorf("connection %d never took its path (%v; %+v): %w", n, rnet.FallbackReason(conn), stats, err) //nolint:errorlint // a remark, and maybe nil
		}
		if message[0] == lastPing {
			return nil
		}
	}
}

// An ending is what a client read after the last ping.
type ending struct {
	number int
	got    []byte
	// err is nil for EOF.
	err     error
	overTCP bool
}

func readReply(conn net.Conn) (ending, error) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience + patience/2))
	message := []byte{ping, 0}
	var before rnet.ConnStats
	for message[0] != lastPing {
		_, err := io.ReadFull(conn, message)
		if before, _ = rnet.StatsOf(conn); err == nil {
			_, err = conn.Write(message)
		}
		if err != nil {
			return ending{}, fmt.Errorf("before the reply (%v): %w", rnet.FallbackReason(conn), err) //nolint:errorlint // a remark, and maybe nil
		}
	}
	got, err := io.ReadAll(conn)
	after, _ := rnet.StatsOf(conn)
	return ending{int(message[1]), got, err, after.TCPBytesReceived > before.TCPBytesReceived}, nil
}

func exits(g *guest) {
	require.LessOrEqual(g, *repliesPerExit, 256, "a connection's number is one byte")
	if g.Host == server {
		for range *exitCount {
			process := g.startChild("reply", strconv.Itoa(*repliesPerExit))
			address, err := child.Receive[string](process.Channel)
			require.NoError(g, err, "the child's own line says why")
			g.Tell("address", address)
			g.Hear("read")
			require.NoError(g, process.Close(), "the child's own line says why")
		}
		return
	}
	var processes, withEOF, withReset, lost, lastLost, falseEOF, overTCP int
	start := time.Now()
	defer func() { // after a failure too
		g.report("%d processes each wrote replies of 1 byte to 16 KiB on %d quiet connections, back to back, and exited without Close, in %v",
			processes, *repliesPerExit, rounded(time.Since(start)))
		g.report("replies: %d whole then EOF, %d whole then a reset, %d lost bytes (%d of them a process's last write), %d EOF short of the bytes; %d came over TCP",
			withEOF, withReset, lost, lastLost, falseEOF, overTCP)
	}()
	for ; processes < *exitCount; processes++ {
		for _, e := range g.readReplies(g.Hear("address")) {
			want := reply(e.number)
			where := fmt.Sprintf("process %d, connection %d, after %d of %d bytes", processes, e.number, len(e.got), len(want))
			assert.NoError(g, compare(want[:min(len(want), len(e.got))], e.got), where)
			if e.err != nil {
				assert.ErrorIs(g, e.err, syscall.ECONNRESET, where)
			}
			if e.overTCP {
				overTCP++
			}
			switch whole := len(e.got) == len(want); {
			case whole && e.err == nil:
				withEOF++
			case whole:
				withReset++
			case e.err == nil:
				falseEOF++
				g.Errorf("FALSE EOF: %s", where)
			default:
				if lost++; e.number == *repliesPerExit-1 {
					lastLost++
				}
			}
		}
		g.Tell("read", "")
	}
	assert.Less(g, overTCP, processes**repliesPerExit/2, "too few replies took the path to say anything about it")
}

func (g *guest) readReplies(address string) []ending {
	g.Helper()
	dialer := patientDialer
	dialer.Device = exitDevice()
	endings, errs := make([]ending, *repliesPerExit), make([]error, *repliesPerExit)
	var reading sync.WaitGroup
	for i := range endings {
		conn, err := dialer.Dial("tcp", address)
		require.NoError(g, err, "dial %d", i)
		reading.Go(func() { endings[i], errs[i] = readReply(conn) })
		_, anchored := rnet.StatsOf(conn)
		require.True(g, anchored, "dial %d stays on kernel TCP: %v", i, rnet.FallbackReason(conn))
	}
	reading.Wait()
	require.NoError(g, errors.Join(errs...))
	return endings
}
