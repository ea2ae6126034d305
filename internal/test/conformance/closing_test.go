//go:build linux

package conformance

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

func closeFreesBlockedCalls(t *testing.T, n *testbed.Network) {
	client, _ := pair(t, n)
	reads := []<-chan error{blockRead(t, client), blockRead(t, client)}
	writes := []<-chan error{blockWrite(t, client), block(t, func() error { return writeUntilError(client) })}
	require.NoError(t, client.Close())
	for i := range reads {
		requireOpError(t, testbed.Await(t, reads[i]), "read", net.ErrClosed)
		requireOpError(t, testbed.Await(t, writes[i]), "write", net.ErrClosed)
	}
}

func closeFreesAccept(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	accept := func() error {
		conn, err := ln.Accept()
		assert.True(t, conn == nil, "got %#v", conn)
		return err
	}
	first, second := block(t, accept), block(t, accept)
	require.NoError(t, ln.Close())
	requireOpError(t, testbed.Await(t, first), "accept", net.ErrClosed)
	requireOpError(t, testbed.Await(t, second), "accept", net.ErrClosed)
	requireOpError(t, accept(), "accept", net.ErrClosed)
	requireOpError(t, ln.Close(), "close", net.ErrClosed)
}

func writingGoesOnAfterPeersCloseWrite(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	send(t, client, "request")
	require.NoError(t, client.CloseWrite())
	requireOpError(t, write(client, []byte("x")), "write", syscall.EPIPE)
	expectAll(t, server, []byte("request"))

	// More than a fresh window, so updates must flow from the half-closed end.
	response := testbed.Bytes(4, 600_000)
	written := testbed.Go(func() error { return errors.Join(write(server, response), server.Close()) })
	expectAll(t, client, response)
	require.NoError(t, testbed.Await(t, written))
}

func writingFailsAfterPeersClose(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	require.NoError(t, server.Close())
	expectEOF(t, client)
	requireBroken(t, writeUntilError(client))

	client, server = pair(t, n)
	blocked := blockWrite(t, client)
	require.NoError(t, server.Close())
	requireBroken(t, testbed.Await(t, blocked))
}

func listenerCloseResetsOnlyTheUnaccepted(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	client, server := n.Connect(t, ln), testbed.Accept(t, ln)
	unaccepted := n.Connect(t, ln)
	require.NoError(t, ln.Close())
	requireOpError(t, readByte(unaccepted), "read", syscall.ECONNRESET)
	exchange(t, client, server)
}

func listenerCloseFreesThePort(t *testing.T, n *testbed.Network) {
	// Another process may take a loopback port in between, though not each time.
	for attempt := 1; ; attempt++ {
		old := n.Listener(t)
		client, server := n.Connect(t, old), testbed.Accept(t, old)
		require.NoError(t, old.Close())
		ln, err := n.Listen(old.Addr().String())
		if errors.Is(err, syscall.EADDRINUSE) && n.Host.IsLoopback() && attempt < 3 {
			continue
		}
		require.NoError(t, err, "listening again while an accepted connection lives")
		t.Cleanup(func() { _ = ln.Close() })
		exchange(t, n.Connect(t, ln), testbed.Accept(t, ln))
		exchange(t, client, server)
		return
	}
}
