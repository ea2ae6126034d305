package beneath

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/leaf/settings"
)

// Here package net stands for both the real one and its twin. The tests of
// cmd/rnet/internal/gotool have the two apart.

func listen(t *testing.T) (ln *Listener, addr *net.TCPAddr) {
	const address = "127.0.0.1:0"
	ln, err := Listen(t.Context(), "tcp", address, new(net.ListenConfig), func(control func(string, string, syscall.RawConn) error) (*net.TCPListener, error) {
		tcp, err := (&net.ListenConfig{Control: control}).Listen(t.Context(), "tcp", address)
		require.NoError(t, err)
		addr = tcp.Addr().(*net.TCPAddr)
		return tcp.(*net.TCPListener), nil
	})
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln, addr
}

var errMapped = errors.New("as package net puts it")

func dial(ctx context.Context, addr *net.TCPAddr) (*net.TCPConn, *Conn, error) {
	return Dial(ctx, "tcp", addr, new(net.Dialer), func(ctx context.Context, control Control) (*net.TCPConn, error) {
		// Package net has looked at the context before it comes here.
		conn, err := (&net.Dialer{ControlContext: control}).DialContext(context.WithoutCancel(ctx), "tcp", addr.String())
		tcp, _ := conn.(*net.TCPConn)
		return tcp, bare(err)
	}, func(error) error { return errMapped })
}

func pair(t *testing.T) (client, server *Conn) {
	ln, addr := listen(t)
	near, client, err := dial(t.Context(), addr)
	require.NoError(t, err)
	far, server, err := ln.Accept()
	require.NoError(t, err)
	require.NotNil(t, client)
	require.NotNil(t, server)
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	assert.Equal(t, near.LocalAddr().String(), far.RemoteAddr().String())
	return client, server
}

func TestOnlyTheOffSwitchBypassesNegotiation(t *testing.T) {
	for value, want := range map[string]bool{"": true, "tcp,shm": true, "rdma": true, "nonsense": true, "tcp": false, `"TCP, tcp"`: false} {
		t.Setenv(settings.Transports.Name, value)
		assert.Equal(t, want, Serves(), value)
	}
}

func TestAPlainServerLeavesNothingToDivert(t *testing.T) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer ln.Close()
	tcp, diverted, err := dial(t.Context(), ln.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	assert.NoError(t, tcp.Close())
	assert.Nil(t, diverted)
}

func TestErrorsAreBare(t *testing.T) {
	client, server := pair(t)
	require.NoError(t, client.SetDeadline(time.Unix(1, 0)))
	_, err := client.Read(make([]byte, 1))
	assert.Same(t, os.ErrDeadlineExceeded, err)
	require.NoError(t, client.Close())
	assert.Equal(t, net.ErrClosed, client.Close())
	_, err = server.Read(make([]byte, 1))
	assert.Same(t, io.EOF, err)

	ln, addr := listen(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, _, err = dial(ctx, addr)
	assert.Same(t, errMapped, err)
	require.NoError(t, ln.Close())
	_, _, err = ln.Accept()
	assert.Equal(t, net.ErrClosed, err)
	_, _, err = dial(t.Context(), addr)
	assert.Equal(t, os.NewSyscallError("connect", syscall.ECONNREFUSED), err)
}

func TestABarePathAnswersRawReads(t *testing.T) {
	t.Setenv(settings.Transports.Name, "shm")
	client, server := pair(t)
	var token int
	read := func(wait bool) (got string, err error) {
		require.NoError(t, server.RawRead(func(fd uintptr) bool {
			var buf [8]byte
			token = int(fd)
			n, errno, handled := ReadDescriptor(token, buf[:])
			require.True(t, handled)
			got, err = string(buf[:max(n, 0)]), errno
			return !wait || !errors.Is(errno, syscall.EAGAIN)
		}))
		return got, err
	}
	_, err := read(false)
	assert.Equal(t, syscall.EAGAIN, err)

	_, err = client.Write([]byte("hello"))
	require.NoError(t, errors.Join(err, client.Shutdown(syscall.SHUT_WR)))
	for _, want := range []string{"hello", ""} {
		got, err := read(true)
		assert.NoError(t, err)
		assert.Equal(t, want, got)
	}

	_, _, handled := ReadDescriptor(token, make([]byte, 1))
	assert.False(t, handled, "the token has lapsed")
	_, err = syscall.Read(token, make([]byte, 1))
	assert.Equal(t, syscall.EBADF, err)
	_, err = server.File()
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}
