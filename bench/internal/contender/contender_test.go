//go:build linux && !nordma && (amd64 || arm64)

package contender

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

// testStream sends more than a ring holds, in writes that do not divide it.
func testStream(t *testing.T, listen func(string) (net.Listener, error), dial func(string) (net.Conn, error)) {
	ln, err := listen("127.0.0.1")
	require.NoError(t, err)
	defer func() { assert.NoError(t, ln.Close()) }()
	data := make([]byte, 3*ringSize+17)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		conn, err := ln.Accept()
		if assert.NoError(t, err) {
			_, err = io.CopyBuffer(conn, struct{ io.Reader }{bytes.NewReader(data)}, make([]byte, 70001))
			assert.NoError(t, err)
			assert.NoError(t, conn.Close())
		}
	}()
	conn, err := dial(ln.Addr().String())
	require.NoError(t, err)
	got, err := io.ReadAll(conn)
	assert.NoError(t, err)
	assert.NoError(t, conn.Close())
	<-sent
	assert.True(t, bytes.Equal(data, got))
}

func TestRing(t *testing.T) { testStream(t, listenRing, dialRing) }

// libc has rsockets' signatures, and needs no device.
func TestSocketAPIOnLibc(t *testing.T) {
	api, err := loadSocketAPI("libc.so.6", "")
	require.NoError(t, err)
	testStream(t, api.listenOn, api.dial)

	_, err = api.socket.call(0xffff, syscall.SOCK_STREAM, 0)
	assert.ErrorIs(t, err, syscall.EAFNOSUPPORT)
	_, err = loadSocketAPI("libabsent.so.0", "r")
	assert.ErrorIs(t, err, ErrUnavailable)
}
