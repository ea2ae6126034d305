//go:build linux

package conformance

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

func readReturnsWhatIsThere(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	count, err := server.Read(nil)
	require.NoError(t, err)
	require.Zero(t, count)

	send(t, client, "abc")
	expect(t, server, "a")
	large := make([]byte, 1<<20)
	count, err = server.Read(large)
	require.NoError(t, err)
	assert.Equal(t, "bc", string(large[:count]))
}

func emptyWriteSendsNothing(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	send(t, client, "")
	got := make([]byte, 8)
	read := block(t, func() error { return errOf(server.Read(got)) })
	send(t, client, "")
	send(t, client, "x")
	require.NoError(t, testbed.Await(t, read))
	assert.Equal(t, byte('x'), got[0])
}

func concurrentWritesDoNotInterleave(t *testing.T, n *testbed.Network) {
	const writers, rounds = 4, 3
	// Each writer has its own size, and the largest outgrows a fresh window.
	sizes := [writers]int{7, 3001, 70_001, 300_007}
	client, server := pair(t, n)
	received := testbed.Go(func() error {
		r := bufio.NewReader(server)
		for range writers * rounds {
			first, err := r.Peek(1)
			if err != nil {
				return err
			}
			writer := first[0]
			record := make([]byte, sizes[writer])
			if _, err := io.ReadFull(r, record); err != nil {
				return err
			}
			if bytes.Count(record, []byte{writer}) != len(record) {
				_ = server.Close()
				return fmt.Errorf("another write cut into writer %d's", writer)
			}
		}
		return nil
	})
	testbed.All(t, writers, func(i int) error {
		for range rounds {
			if err := write(client, bytes.Repeat([]byte{byte(i)}, sizes[i])); err != nil {
				return err
			}
		}
		return nil
	})
	require.NoError(t, testbed.Await(t, received))
}

func concurrentReadsShareTheStream(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	size := n.Scale(1 << 20)
	written := testbed.Go(func() error { return errors.Join(write(client, make([]byte, size)), client.CloseWrite()) })
	var total atomic.Int64
	testbed.All(t, 4, func(int) error {
		count, err := io.Copy(io.Discard, struct{ io.Reader }{server})
		total.Add(count)
		return err
	})
	require.NoError(t, testbed.Await(t, written))
	assert.EqualValues(t, size, total.Load())
}

func readWorksWhileWriteIsBlocked(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	blocked := blockWrite(t, client)
	// More than a fresh window, so the blocked end must also send updates.
	data := testbed.Bytes(2, 600_000)
	written := testbed.Go(func() error { return write(server, data) })
	expect(t, client, string(data))
	require.NoError(t, testbed.Await(t, written))
	assert.Empty(t, blocked)
}

func buffersAreLeftAloneAfterReturn(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	abandoned := make([]byte, 64<<10)
	require.NoError(t, server.SetReadDeadline(time.Now().Add(moment)))
	requireTimeout(t, errOf(server.Read(abandoned)), "read")
	require.NoError(t, server.SetReadDeadline(never))

	for _, size := range []int{16, 2000, 200_000} {
		written := testbed.Go(func() error {
			data := testbed.Bytes(3, size)
			defer clear(data)
			return write(client, data)
		})
		expect(t, server, string(testbed.Bytes(3, size)))
		require.NoError(t, testbed.Await(t, written))
	}
	requireSame(t, make([]byte, len(abandoned)), abandoned)
}

func receivedBytesOutliveAFailedWrite(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	send(t, server, "goodbye")
	require.NoError(t, server.Close())
	requireBroken(t, writeUntilError(client))
	expect(t, client, "goodbye")
}

func smallWritesNeedNoFlush(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	for range n.Scale(200) {
		parts := net.Buffers{[]byte("header"), nil, []byte("body")}
		count, err := parts.WriteTo(client)
		require.NoError(t, err)
		require.EqualValues(t, 10, count)
		expect(t, server, "headerbody")
		send(t, server, "o")
		send(t, server, "k")
		expect(t, client, "ok")
	}
}

func readFromHoldsNothingBack(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	source, feed := io.Pipe()
	defer feed.Close()
	copied := testbed.Go(func() error { return errOf(client.ReadFrom(source)) })
	for _, piece := range []string{"a", "second", strings.Repeat("z", 5000)} {
		send(t, feed, piece)
		expect(t, server, piece)
	}
	// A source that is silent keeps neither Write nor Close waiting.
	exchange(t, client, server)
	require.NoError(t, client.Close())
	expectEOF(t, server)
	send(t, feed, "too late")
	requireOpError(t, testbed.Await(t, copied), "readfrom", net.ErrClosed)
}

func writeToHoldsNothingBack(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	drain, sink := io.Pipe()
	defer drain.Close()
	copied := testbed.Go(func() error { return errOf(server.WriteTo(sink)) })
	for _, piece := range []string{"a", "second", strings.Repeat("z", 5000)} {
		send(t, client, piece)
		expect(t, drain, piece)
	}
	// A sink that is stuck does not keep Close waiting, and what it was handed
	// stays valid.
	send(t, client, "held")
	expect(t, drain, "h")
	require.NoError(t, server.Close())
	expectEOF(t, client)
	expect(t, drain, "eld")
	requireOpError(t, testbed.Await(t, copied), "writeto", net.ErrClosed)
}

func blockedCopiesStarveNobody(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	for range max(4, n.Scale(32)) {
		client, server := asTCP(t, n.Connect(t, ln)), asTCP(t, testbed.Accept(t, ln))
		source, feed := io.Pipe()
		drain, sink := io.Pipe()
		t.Cleanup(func() { _, _ = feed.Close(), drain.Close() })
		go func() { _, _ = client.ReadFrom(source) }()
		go func() { _, _ = server.WriteTo(sink) }()
		require.NoError(t, write(feed, make([]byte, 20_000)))
		require.NoError(t, readByte(drain))
	}
	transferBothWays(t, asTCP(t, n.Connect(t, ln)), asTCP(t, testbed.Accept(t, ln)), n.Scale(4<<20))
}
