//go:build linux

package conformance

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

func eofIsBare(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	send(t, client, "last")
	require.NoError(t, client.Close())
	expect(t, server, "last")
	expectEOF(t, server)
	expectEOF(t, server)
}

func timeoutsAreTemporary(t *testing.T, n *testbed.Network) {
	client, _ := pair(t, n)
	deadline := time.Now().Add(moment)
	require.NoError(t, client.SetDeadline(deadline))
	err := readByte(client)
	assert.False(t, time.Now().Before(deadline), "timed out early")
	requireTimeout(t, err, "read")
	var opErr *net.OpError
	require.ErrorAs(t, err, &opErr)
	assert.Equal(t, client.LocalAddr(), opErr.Source)
	assert.Equal(t, client.RemoteAddr(), opErr.Addr)
	requireTimeout(t, writeUntilError(client), "write")
}

func tlsSurvivesATimeout(t *testing.T, n *testbed.Network) {
	rawClient, rawServer := pair(t, n)
	serverConfig, clientConfig := testbed.TLS()
	client, server := tls.Client(rawClient, clientConfig), tls.Server(rawServer, serverConfig)
	handshake := testbed.Go(server.Handshake)
	require.NoError(t, client.Handshake())
	require.NoError(t, testbed.Await(t, handshake))

	read := blockRead(t, server)
	require.NoError(t, server.SetReadDeadline(longAgo))
	require.ErrorIs(t, testbed.Await(t, read), os.ErrDeadlineExceeded)
	require.NoError(t, server.SetReadDeadline(never))
	exchange(t, client, server)
}

func fatalErrorIsPermanent(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	read := blockRead(t, client)
	reset(t, server)
	requireFatal(t, testbed.Await(t, read), "read", syscall.ECONNRESET)
	for range 3 {
		requireBroken(t, write(client, []byte("x")))
		// The kernel reports a reset once, and an end of stream from then on.
		if n.Is(testbed.Kernel) {
			expectEOF(t, client)
		} else {
			requireOpError(t, readByte(client), "read", syscall.ECONNRESET)
		}
	}
}

func dialIsRefused(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	vacant := addrPort(t, ln.Addr())
	if n.Host.IsLoopback() {
		// Holding the port on one loopback address keeps other processes'
		// wildcard listeners off it on all of them.
		vacant = netip.AddrPortFrom(netip.MustParseAddr("127.82.78.1"), vacant.Port())
	} else {
		require.NoError(t, ln.Close())
	}
	conn, err := n.Dial(t.Context(), vacant.String())
	assert.True(t, conn == nil, "got %#v", conn)
	requireFatal(t, err, "dial", syscall.ECONNREFUSED)
}

func dialObeysItsContext(t *testing.T, n *testbed.Network) {
	address := n.Listener(t).Addr().String()

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	conn, err := n.Dial(cancelled, address)
	assert.True(t, conn == nil, "got %#v", conn)
	requireOpError(t, err, "dial", context.Canceled)

	expired, cancel := context.WithDeadline(t.Context(), longAgo)
	defer cancel()
	conn, err = n.Dial(expired, address)
	assert.True(t, conn == nil, "got %#v", conn)
	requireOpError(t, err, "dial", context.DeadlineExceeded)
	assert.True(t, os.IsTimeout(err))

	// The context covers the dial and not the connection.
	ln := n.Listener(t)
	brief, cancel := context.WithCancel(t.Context())
	conn, err = n.Dial(brief, ln.Addr().String())
	cancel()
	require.NoError(t, err)
	defer conn.Close()
	exchange(t, conn, testbed.Accept(t, ln))
}

func portInUse(t *testing.T, n *testbed.Network) {
	ln, err := n.Listen(n.Listener(t).Addr().String())
	assert.True(t, ln == nil, "got %#v", ln)
	requireOpError(t, err, "listen", syscall.EADDRINUSE)
}

func everyCallFailsAfterClose(t *testing.T, n *testbed.Network) {
	client, server := pair(t, n)
	send(t, server, "ab")
	expect(t, client, "a")
	require.NoError(t, client.SetDeadline(longAgo))
	require.NoError(t, client.Close())

	requireOpError(t, readByte(client), "read", net.ErrClosed)
	requireOpError(t, errOf(client.Read(nil)), "read", net.ErrClosed)
	requireOpError(t, write(client, []byte("x")), "write", net.ErrClosed)
	requireOpError(t, write(client, nil), "write", net.ErrClosed)
	requireOpError(t, errOf(client.ReadFrom(strings.NewReader("x"))), "readfrom", net.ErrClosed)
	requireOpError(t, errOf(client.WriteTo(io.Discard)), "writeto", net.ErrClosed)
	requireOpError(t, client.CloseRead(), "close", net.ErrClosed)
	requireOpError(t, client.CloseWrite(), "close", net.ErrClosed)
	requireOpError(t, client.Close(), "close", net.ErrClosed)
	for name, err := range setters(client) {
		require.Error(t, err, name)
		requireOpError(t, err, "set", net.ErrClosed)
	}
}
