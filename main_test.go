package rnet_test

import (
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

// patience detects a hang, and says nothing about speed.
const patience = time.Minute

func TestMain(m *testing.M) { leakcheck.Main(m) }

func skipOnRealDevice(t *testing.T) {
	if os.Getenv("RNET_TEST_RDMA") != "" {
		t.Skip("this run is for the real device")
	}
}

func closing[C io.Closer](t *testing.T, c C, err error) C {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func listen(t *testing.T, lc rnet.ListenConfig, network, address string) net.Listener {
	t.Helper()
	ln, err := lc.Listen(t.Context(), network, address)
	return closing(t, ln, err)
}

// connect dials address, which leads to ln, and checks that bytes pass.
func connect(t *testing.T, d rnet.Dialer, network, address string, ln net.Listener) (client, server net.Conn) {
	t.Helper()
	// A second address family that joined a slow dial would reach ln too.
	d.NegotiationTimeout, d.FallbackDelay = patience, patience
	client, err := d.Dial(network, address)
	closing(t, client, err)
	require.NoError(t, ln.(rnet.Listener).SetDeadline(time.Now().Add(patience)))
	server, err = ln.Accept()
	closing(t, server, err)
	requireDelivery(t, server, client)
	requireDelivery(t, client, server)
	return client, server
}

func requireDelivery(t *testing.T, from, to net.Conn) {
	t.Helper()
	require.Implements(t, (*rnet.Conn)(nil), from)
	buffers := [][]byte{[]byte("one "), nil, []byte("two")}
	n, err := rnet.WriteBuffers(from, buffers)
	require.NoError(t, err)
	require.EqualValues(t, 7, n)
	require.Equal(t, [][]byte{[]byte("one "), nil, []byte("two")}, buffers)

	got := make([]byte, n)
	require.NoError(t, to.SetReadDeadline(time.Now().Add(patience)))
	_, err = io.ReadFull(to, got)
	require.NoError(t, err)
	require.Equal(t, "one two", string(got))
}

func requireTransport(t *testing.T, want rnet.Transport, conns ...net.Conn) {
	t.Helper()
	for _, conn := range conns {
		require.Equal(t, want, rnet.TransportOf(conn), "fallback: %v", rnet.FallbackReason(conn))
	}
}
