package twohosts

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

const (
	endless = math.MaxInt64
	chunk   = 16 << 10
)

var errWrongBytes = errors.New("wrong bytes")

// A flow writes its host's seeded stream, and checks every byte of the other's.
type flow struct {
	conn net.Conn
	// stop makes the writer close its half early.
	stop atomic.Bool
	read atomic.Int64
	// done is closed when both directions have ended, and guards the rest.
	done              chan struct{}
	ended             time.Time
	written           int64
	readErr, writeErr error
}

func startFlow(conn net.Conn, host int, size int64) *flow {
	f := &flow{conn: conn, done: make(chan struct{})}
	var directions sync.WaitGroup
	directions.Go(func() { f.writeErr = f.send(conn, testbed.Stream(uint64(host)), size) })
	directions.Go(func() { f.readErr = f.verify(conn, testbed.Stream(uint64(client+server-host))) })
	go func() {
		directions.Wait()
		f.ended = time.Now()
		close(f.done)
	}()
	return f
}

func (f *flow) send(conn net.Conn, stream io.Reader, size int64) error {
	data := make([]byte, chunk)
	for f.written < size && !f.stop.Load() {
		_, _ = stream.Read(data)
		n, err := conn.Write(data)
		if f.written += int64(n); err != nil {
			return err
		}
	}
	return conn.(rnet.Conn).CloseWrite()
}

func (f *flow) verify(conn net.Conn, stream io.Reader) error {
	got, want := make([]byte, chunk), make([]byte, chunk)
	for {
		n, err := conn.Read(got)
		_, _ = stream.Read(want[:n])
		if !bytes.Equal(got[:n], want[:n]) {
			_ = conn.Close() // frees the writer
			return errWrongBytes
		}
		if f.read.Add(int64(n)); err != nil {
			return err
		}
	}
}

func (f *flow) String() string {
	return fmt.Sprintf("read %d bytes (%v), wrote %d (%v)", f.read.Load(), f.readErr, f.written, f.writeErr)
}

// awaitTraffic returns once more than a window of new bytes has come.
func (g *guest) awaitTraffic(f *flow) {
	g.Helper()
	goal := f.read.Load() + 2*window
	for start := time.Now(); f.read.Load() < goal; {
		select {
		case <-f.done:
			g.Fatalf("the connection ended under traffic: %v", f)
		case <-time.After(10 * time.Millisecond):
			require.Less(g, time.Since(start), testbed.Patience, "traffic stalled at %d bytes", f.read.Load())
		}
	}
}

// busyFlow returns once traffic runs both ways.
func (g *guest) busyFlow(conn net.Conn) *flow {
	g.Helper()
	f := startFlow(conn, g.Host, endless)
	g.awaitTraffic(f)
	g.Meet("busy")
	return f
}

func (g *guest) awaitEnd(f *flow) {
	g.Helper()
	select {
	case <-f.done:
	case <-time.After(testbed.Patience):
		stats, _ := rnet.StatsOf(f.conn)
		g.Logf("%+v\n%s%s%s", stats, g.Command("rdma resource show qp"), g.Command("rdma statistic show"), g.Command("tc -s qdisc"))
		g.Fatalf("Read or Write is still blocked after %v, with %d bytes read", testbed.Patience, f.read.Load())
	}
	require.NotErrorIs(g, f.readErr, errWrongBytes, "%v", f)
	require.NotErrorIs(g, f.readErr, syscall.EPROTO, "an honest peer was blamed: %v", f)
}

// settle waits for a flow's end, and reports whether it was whole. Either way an
// EOF must have come after all that the other guest wrote.
func (g *guest) settle(f *flow) (whole bool) {
	g.Helper()
	g.awaitEnd(f)
	g.Tell("written", strconv.FormatInt(f.written, 10))
	written := g.Hear("written")
	if !errors.Is(f.readErr, io.EOF) {
		return false
	}
	require.Equal(g, written, strconv.FormatInt(f.read.Load(), 10), "EOF too soon: %v", f)
	return f.writeErr == nil
}

func (g *guest) requireWhole(f *flow) {
	g.Helper()
	require.True(g, g.settle(f), "the connection broke: %v", f)
}

// requireBroken waits for a flow to fail, and logs how long that took.
func (g *guest) requireBroken(f *flow, since time.Time) {
	g.Helper()
	g.awaitEnd(f)
	require.NotErrorIs(g, f.readErr, io.EOF, "the peer never closed: %v", f)
	require.Error(g, f.writeErr)
	g.logNoticed(f.ended.Sub(since), f.readErr)
}

// requireEnded is requireBroken for network tcp, where a peer that dies with no
// byte at risk leaves an EOF, as on kernel TCP.
func (g *guest) requireEnded(f *flow, since time.Time) {
	g.Helper()
	g.awaitEnd(f)
	g.Logf("the end: %v", f)
	require.Error(g, f.writeErr)
	g.logNoticed(f.ended.Sub(since), f.writeErr)
}

func (g *guest) logNoticed(after time.Duration, err error) {
	g.Helper()
	g.Logf("NOTICED %s, guest %d, after %v: %v", g.Name(), g.Host, after.Round(10*time.Millisecond), err)
	op, ok := errors.AsType[*net.OpError](err)
	require.True(g, ok && !op.Timeout(), "not a permanent *net.OpError: %#v", err)
}

// requireServes makes a new connection after a fault, and uses it.
func (g *guest) requireServes(s service) {
	g.Helper()
	g.Meet("repaired")
	g.requireWhole(startFlow(g.connect(s, g.redial, "rdma"), g.Host, 4*chunk))
}
