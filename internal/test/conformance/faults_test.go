//go:build linux

package conformance

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func closeReturnsThoughPeerNeverReads(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	accepted := fill(t, client)
	require.NoError(t, testbed.Await(t, testbed.Go(client.Close)))
	expectAll(t, server, testbed.Bytes(fillSeed, accepted))
}

func manyDialsNeedNoAccept(t *testing.T, n *testbed.Network) {
	const dials = 16
	ln := n.Listener(t)
	testbed.All(t, dials, func(i int) error {
		client, err := n.Dial(t.Context(), ln.Addr().String())
		if err != nil {
			return err
		}
		t.Cleanup(func() { _ = client.Close() })
		return write(client, []byte{byte(i)})
	})
	seen := map[byte]bool{}
	for range dials {
		id := make([]byte, 1)
		require.NoError(t, errOf(testbed.Accept(t, ln).Read(id)))
		seen[id[0]] = true
	}
	assert.Len(t, seen, dials)
}

func shortReadsStrandNothing(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	message := string(testbed.Bytes(11, 5000))
	send(t, client, message)
	expect(t, iotest.OneByteReader(server), message)
	exchange(t, client, server)
}

func blockedWriterLeavesReaderItsWakeup(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	blocked := blockWrite(t, client)
	for i := range n.Scale(400) {
		read := testbed.Go(func() error { return readByte(client) })
		// Meet the reader both while it polls and once it sleeps.
		if i%20 == 0 {
			time.Sleep(time.Millisecond)
		}
		send(t, server, "x")
		require.NoError(t, testbed.Await(t, read))
	}
	assert.Empty(t, blocked)
}

func unreadOneByteWritesDoNotBlock(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	data := testbed.Bytes(12, 10_000)
	require.NoError(t, client.SetWriteDeadline(time.Now().Add(testbed.Patience)))
	for i := range data {
		require.NoError(t, write(client, data[i:i+1]), "write %d", i)
	}
	expect(t, server, string(data))
}

func listenerCloseRacesWithAccept(t *testing.T, n *testbed.Network) {
	// Close comes at every stage of a dial, however long one takes here.
	start := time.Now()
	n.Pair(t)
	span, rounds := min(2*time.Since(start), 200*time.Millisecond), max(10, n.Scale(40))
	for round := range rounds {
		raceCloseWithAccept(t, n, span*time.Duration(round)/time.Duration(rounds))
	}
}

func raceCloseWithAccept(t *testing.T, n *testbed.Network, headStart time.Duration) {
	host := n.Host
	if host.IsLoopback() {
		// A late dial must not meet whoever takes the port next on 127.0.0.1.
		host = netip.MustParseAddr("127.82.78.2")
	}
	ln, err := n.Listen(netip.AddrPortFrom(host, 0).String())
	require.NoError(t, err)
	accepting := testbed.Go(func() error {
		for {
			conn, err := ln.Accept()
			if err != nil {
				return err
			}
			// Whatever Accept returned is the caller's, and works.
			if err := errors.Join(write(conn, []byte("x")), patient(conn).Close()); err != nil {
				return err
			}
		}
	})
	dial := func() error {
		conn, err := n.Dial(t.Context(), ln.Addr().String())
		if err != nil {
			return err
		}
		defer conn.Close()
		// The kernel may drop a half-made connection in silence, and a probe
		// then draws the reset.
		_ = conn.(rnet.Conn).SetKeepAlivePeriod(time.Second)
		return readByte(conn)
	}
	dials := []<-chan error{testbed.Go(dial), testbed.Go(dial)}
	time.Sleep(headStart)
	require.NoError(t, ln.Close())
	requireOpError(t, testbed.Await(t, accepting), "accept", net.ErrClosed)
	causes := []error{syscall.ECONNREFUSED, syscall.ECONNRESET}
	if n.Is(testbed.Adapter) {
		// The connection manager drops a rejection that overtakes the acceptance
		// before it, and a queue pair that is gone answers nothing.
		causes = append(causes, syscall.ETIMEDOUT)
	}
	for _, dialed := range dials {
		if err := testbed.Await(t, dialed); err != nil {
			requireCause(t, err, causes...)
		}
	}
}

func addressesOutliveThePeer(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	client := n.Connect(t, ln)
	require.NoError(t, client.Close())
	// The first look at the addresses comes after the peer has gone.
	server := testbed.Accept(t, ln)
	expectEOF(t, server)
	requireBroken(t, writeUntilError(server))
	assert.Equal(t, addrPort(t, client.LocalAddr()), addrPort(t, server.RemoteAddr()))
	assert.Equal(t, addrPort(t, ln.Addr()), addrPort(t, server.LocalAddr()))
}

// lastResponseSurvivesAnUpload has a server refuse a request without reading
// the rest of it, so that its Close is a reset.
func lastResponseSurvivesAnUpload(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	upload := testbed.Go(func() error { return writeUntilError(client) })
	require.NoError(t, readByte(server))
	send(t, server, "413 too large")
	require.NoError(t, server.Close())
	requireBroken(t, testbed.Await(t, upload))
	expect(t, client, "413 too large")
}
