//go:build linux

package conformance

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func expiredDeadlineBeatsWaitingData(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	send(t, server, "ab")
	expect(t, client, "a")
	require.NoError(t, client.SetDeadline(longAgo))
	requireTimeout(t, readByte(client), "read")
	written, err := client.Write([]byte("never sent"))
	assert.Zero(t, written)
	requireTimeout(t, err, "write")

	require.NoError(t, client.SetDeadline(time.Now().Add(time.Hour)))
	expect(t, client, "b")
	exchange(t, client, server)
}

func deadlineReachesBlockedRead(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	for _, wait := range []time.Duration{-time.Hour, moment} {
		require.NoError(t, client.SetReadDeadline(time.Now().Add(time.Hour)))
		read := blockRead(t, client)
		require.NoError(t, client.SetReadDeadline(time.Now().Add(wait)))
		requireTimeout(t, testbed.Await(t, read), "read")
	}
	send(t, client, "writes have their own deadline")
	expect(t, server, "writes have their own deadline")
	require.NoError(t, client.SetReadDeadline(never))
	exchange(t, client, server)
}

func deadlineReachesBlockedWrite(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	first := blockWrite(t, client)
	queued := block(t, func() error { return writeUntilError(client) })
	require.NoError(t, client.SetWriteDeadline(longAgo))
	requireTimeout(t, testbed.Await(t, first), "write")
	requireTimeout(t, testbed.Await(t, queued), "write")
	send(t, server, "reads have their own deadline")
	expect(t, client, "reads have their own deadline")
}

func deadlineCanBeLifted(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	// An attempt counts only if the deadline was lifted before it passed.
	for wait := 3 * moment; ; wait *= 2 {
		deadline := time.Now().Add(wait)
		require.NoError(t, client.SetReadDeadline(deadline))
		read := testbed.Go(func() error { return readByte(client) })
		time.Sleep(moment)
		require.NoError(t, client.SetReadDeadline(never))
		inTime := time.Now().Before(deadline)
		time.Sleep(time.Until(deadline) + moment)
		send(t, server, "x")
		err := testbed.Await(t, read)
		if inTime {
			require.NoError(t, err)
			return
		}
		if err != nil {
			requireTimeout(t, err, "read")
			expect(t, client, "x")
		}
	}
}

// interruptedReadsLoseNothing does what net/http does after every request.
func interruptedReadsLoseNothing(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	for i := range n.Scale(500) {
		got := make([]byte, 1)
		read := testbed.Go(func() error { return errOf(server.Read(got)) })
		require.NoError(t, write(client, []byte{byte(i)}))
		require.NoError(t, server.SetReadDeadline(longAgo))
		err := testbed.Await(t, read)
		require.NoError(t, server.SetReadDeadline(never))
		if err != nil {
			requireTimeout(t, err, "read")
			require.NoError(t, errOf(server.Read(got)))
		}
		require.Equal(t, byte(i), got[0])
	}
	if !race.Enabled {
		assert.Zero(t, testing.AllocsPerRun(10_000, func() {
			_, _ = server.SetReadDeadline(longAgo), server.SetReadDeadline(never)
		}), "allocations to set a past deadline and clear it")
	}
}

func timedOutWriteCountsExactly(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	accepted := fill(t, client)
	require.NoError(t, client.CloseWrite())
	expectAll(t, server, testbed.Bytes(fillSeed, accepted))
}

func settersSucceedAfterPeerLeft(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	require.NoError(t, server.Close())
	expectEOF(t, client)
	for name, err := range setters(client) {
		assert.NoError(t, err, "%s after the end of the stream", name)
	}
	requireBroken(t, writeUntilError(client))
	for name, err := range setters(client) {
		assert.NoError(t, err, "%s after a failed Write", name)
	}
	assert.NoError(t, client.Close())
}
