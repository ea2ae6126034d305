//go:build linux

package conformance

import (
	"bytes"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func closeReadEndsOnlyReading(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	read := blockRead(t, client)
	require.NoError(t, client.CloseRead())
	require.Same(t, io.EOF, testbed.Await(t, read))
	expectEOF(t, client)
	send(t, client, "still writing")
	expect(t, server, "still writing")
}

func closeWriteFreesBlockedWrite(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	blocked := blockWrite(t, client)
	require.NoError(t, client.CloseWrite())
	requireOpError(t, testbed.Await(t, blocked), "write", syscall.EPIPE)
	require.NoError(t, errOf(io.Copy(io.Discard, server)))
	send(t, server, "still reading")
	expect(t, client, "still reading")
}

func copiesCountAndReportErrors(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	data := testbed.Bytes(6, n.Scale(2<<20)+1)
	var got bytes.Buffer
	var received int64
	copied := testbed.Go(func() (err error) {
		received, err = server.WriteTo(&got)
		return err
	})
	// A reader may return bytes together with its error.
	half, errSource := len(data)/2, errors.New("source failed")
	sent, err := client.ReadFrom(iotest.DataErrReader(io.MultiReader(bytes.NewReader(data[:half]), iotest.ErrReader(errSource))))
	requireOpError(t, err, "readfrom", errSource)
	assert.EqualValues(t, half, sent)
	sent, err = client.ReadFrom(io.LimitReader(bytes.NewReader(data[half:]), 1<<30))
	require.NoError(t, err)
	assert.EqualValues(t, len(data)-half, sent)
	require.NoError(t, client.CloseWrite())
	require.NoError(t, testbed.Await(t, copied))
	assert.EqualValues(t, len(data), received)
	requireSame(t, data, got.Bytes())

	drain, sink := io.Pipe()
	require.NoError(t, drain.Close())
	send(t, server, "x")
	requireOpError(t, errOf(client.WriteTo(sink)), "writeto", io.ErrClosedPipe)
	require.NoError(t, client.SetReadDeadline(longAgo))
	requireTimeout(t, errOf(client.WriteTo(io.Discard)), "writeto")
}

func vectoredWriteKeepsOrder(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	data := testbed.Bytes(7, 400_000)
	var parts [][]byte
	for rest, size := data, 0; len(rest) > 0; size += size/8 + 1 {
		cut := min(size, len(rest))
		parts, rest = append(parts, rest[:cut]), rest[cut:]
	}
	var count int64
	written := testbed.Go(func() (err error) {
		defer client.Close()
		count, err = rnet.WriteBuffers(client, parts)
		return err
	})
	expectAll(t, server, data)
	require.NoError(t, testbed.Await(t, written))
	assert.EqualValues(t, len(data), count)
}

func delayedWritesStillArrive(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	require.NoError(t, client.SetNoDelay(false))
	for range 100 {
		send(t, client, "ab")
	}
	expect(t, server, strings.Repeat("ab", 100))
	send(t, client, "c")
	send(t, client, "d")
	require.NoError(t, client.Close())
	expectAll(t, server, []byte("cd"))
}

// holdSends keeps whatever the client sends in flight, until release.
func holdSends(t *testing.T, n *testbed.Network) (release func()) {
	server := n.ServerProvider.(*ibvtest.Host)
	server.Inject(n.Host, ibv.EventPortDown)
	release = sync.OnceFunc(func() { server.Inject(n.Host, ibv.EventPortUp) })
	t.Cleanup(release)
	return release
}

func noDelayDecidesWhetherWritesCoalesce(t *testing.T, n *testbed.Network) {
	const writes = 5
	for noDelay, want := range map[bool]int{true: writes, false: 1} {
		client, server := pair(t, n)
		require.NoError(t, client.SetNoDelay(noDelay))
		release := holdSends(t, n)
		for range writes {
			send(t, client, "x")
		}
		stats, _ := rnet.StatsOf(client)
		assert.EqualValues(t, want, stats.SegmentsSent, "messages sent with SetNoDelay(%t)", noDelay)
		release()
		expect(t, server, strings.Repeat("x", writes))
	}
}

func writeBufferBoundsBytesInFlight(t *testing.T, n *testbed.Network) {
	const small, large = 64 << 10, 200 << 10
	client, server := pair(t, n)
	require.NoError(t, client.SetWriteBuffer(small))
	release := holdSends(t, n)
	accepted := fill(t, client)
	require.LessOrEqual(t, accepted, small)

	data := testbed.Bytes(fillSeed, large)
	require.NoError(t, client.SetWriteBuffer(2*large))
	require.NoError(t, testbed.Await(t, testbed.Go(func() error { return write(client, data[accepted:]) })))
	release()
	expect(t, server, string(data))
}

func keepAliveSparesAnIdlePeer(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	eager := net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 60}
	require.NoError(t, client.SetKeepAliveConfig(eager))
	require.NoError(t, server.SetKeepAliveConfig(eager))
	// Probes go out meanwhile, and neither end may take one for data.
	require.NoError(t, server.SetReadDeadline(time.Now().Add(eager.Idle*13/10)))
	requireTimeout(t, readByte(server), "read")
	require.NoError(t, server.SetReadDeadline(never))
	exchange(t, server, client)
}

func keepAliveFindsAVanishedHost(t *testing.T, n *testbed.Network) {
	n = n.WithRetryTimeout(t, moment)
	client, server := pair(t, n)
	// With no linger, the cleanup does not wait for the host that is gone.
	require.NoError(t, errors.Join(client.SetLinger(0), server.SetLinger(0)))
	require.NoError(t, client.SetKeepAlive(false))
	n.ServerProvider.(*ibvtest.Host).Vanish()
	require.NoError(t, client.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 1}))
	causes := []error{syscall.ETIMEDOUT}
	if n.Is(testbed.IWARP) {
		// An iWARP device reports that its connection ended, and not why.
		causes = append(causes, syscall.ECONNRESET)
	}
	requireOpError(t, readByte(client), "read", causes...)
}

func lingerDecidesHowCloseEnds(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	reset(t, client)
	requireOpError(t, readByte(server), "read", syscall.ECONNRESET)

	for _, seconds := range []int{-1, 60} {
		client, server := pair(t, n)
		require.NoError(t, client.SetLinger(0))
		require.NoError(t, client.SetLinger(seconds))
		data := testbed.Bytes(8, 100_000)
		began := time.Now()
		written := testbed.Go(func() error { return errors.Join(write(client, data), client.Close()) })
		expectAll(t, server, data)
		// By default Close stops waiting if the machine stalls for a second.
		if err := testbed.Await(t, written); seconds > 0 || time.Since(began) < time.Second || !errors.Is(err, syscall.ETIMEDOUT) {
			require.NoError(t, err)
		}
	}
}

func closeWithUnreadBytesResets(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	send(t, client, "ab")
	expect(t, server, "a")
	require.NoError(t, server.Close())
	requireOpError(t, readByte(client), "read", syscall.ECONNRESET)
}

func smallBuffersHoldLittle(t *testing.T, n *testbed.Network) {
	const buffer, openingWindow = 32 << 10, 256 << 10
	client, server := pair(t, n)
	require.NoError(t, client.SetWriteBuffer(buffer))
	require.NoError(t, server.SetReadBuffer(buffer))
	// A window already granted cannot be taken back, so use it up first.
	pump(t, client, server, 2*openingWindow)
	limit := 2 * buffer
	if n.Is(testbed.Kernel | testbed.Anchored) {
		// The kernel doubles both sizes, and may overshoot each by a 64 KiB packet.
		limit = 16 * buffer
	}
	assert.LessOrEqual(t, fill(t, client), limit)
}

func largeReadBufferHoldsMore(t *testing.T, n *testbed.Network) {
	const buffer = 2 << 20
	client, server := pair(t, n)
	require.NoError(t, server.SetReadBuffer(buffer))
	exchange(t, client, server)
	data := testbed.Bytes(9, buffer/2)
	require.NoError(t, testbed.Await(t, testbed.Go(func() error { return write(client, data) })))
	expect(t, server, string(data))
}

func pump(t *testing.T, from, to net.Conn, size int) {
	t.Helper()
	data := testbed.Bytes(10, size)
	written := testbed.Go(func() error { return write(from, data) })
	expect(t, to, string(data))
	require.NoError(t, testbed.Await(t, written))
}

func listenerDeadline(t *testing.T, n *testbed.Network) {
	ln, ok := n.Listener(t).(interface {
		net.Listener
		SetDeadline(time.Time) error
	})
	require.True(t, ok, "the listener has no SetDeadline")
	accept := func() error { _, err := ln.Accept(); return err }

	blocked := block(t, accept)
	require.NoError(t, ln.SetDeadline(time.Now().Add(moment)))
	requireTimeout(t, testbed.Await(t, blocked), "accept")
	client := n.Connect(t, ln)
	requireTimeout(t, accept(), "accept")
	require.NoError(t, ln.SetDeadline(never))
	exchange(t, client, testbed.Accept(t, ln))
	require.NoError(t, ln.Close())
	require.ErrorIs(t, ln.SetDeadline(never), net.ErrClosed)
}
