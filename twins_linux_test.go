package rnet_test

import (
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet"
)

func protocolOf(t *testing.T, socket syscall.Conn) (protocol int) {
	raw, err := socket.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { protocol, _ = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PROTOCOL) }))
	return protocol
}

func TestSetMultipathTCPReachesTheSocket(t *testing.T) {
	for _, use := range []bool{false, true} {
		var oracle net.ListenConfig
		var lc rnet.ListenConfig
		var d rnet.Dialer
		oracle.SetMultipathTCP(use)
		lc.SetMultipathTCP(use)
		d.SetMultipathTCP(use)
		plain, err := oracle.Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer plain.Close()
		want := protocolOf(t, plain.(syscall.Conn))

		ln, err := lc.Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer ln.Close()
		conn, err := d.Dial("tcp", ln.Addr().String())
		require.NoError(t, err)
		defer conn.Close()
		assert.Equal(t, want, protocolOf(t, conn.(syscall.Conn)))
		assert.Equal(t, want, protocolOf(t, ln.(syscall.Conn)))
		if want == unix.IPPROTO_MPTCP {
			assert.ErrorContains(t, rnet.FallbackReason(conn), "Multipath TCP")
		}
	}
}

func TestFileListener(t *testing.T) {
	inherit := func(network, address string) net.Listener {
		plain, err := net.Listen(network, address)
		require.NoError(t, err)
		t.Cleanup(func() { _ = plain.Close() })
		file, err := plain.(interface{ File() (*os.File, error) }).File()
		require.NoError(t, err)
		defer file.Close()
		ln, err := rnet.FileListener(file)
		require.NoError(t, err)
		t.Cleanup(func() { _ = ln.Close() })
		return ln
	}
	ln := inherit("tcp", "127.0.0.1:0")
	client, err := rnet.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	server, err := ln.(rnet.Listener).Accept()
	require.NoError(t, err)
	defer server.Close()
	require.Eventually(t, func() bool {
		return rnet.TransportOf(client) == rnet.SHM && rnet.TransportOf(server) == rnet.SHM
	}, time.Minute, time.Millisecond)

	ln = inherit("unix", filepath.Join(t.TempDir(), "s"))
	require.IsType(t, new(net.UnixListener), ln)
	local, err := new(rnet.Dialer).DialUnix(t.Context(), "unix", nil, ln.Addr().(*net.UnixAddr))
	require.NoError(t, err)
	require.NoError(t, local.Close())

	notASocket, err := os.Open(os.DevNull)
	require.NoError(t, err)
	defer notASocket.Close()
	_, err = rnet.FileListener(notASocket)
	assert.ErrorIs(t, err, syscall.ENOTSOCK)
	_, err = rnet.FileListener(nil)
	assert.ErrorIs(t, err, syscall.EINVAL)
}
