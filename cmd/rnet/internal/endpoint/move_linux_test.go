package endpoint

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/test/testhost"
	"github.com/rsock-go/rnet/rsock"
)

var ip = netip.MustParseAddr("192.0.2.1")

// streamOnPath returns a stream of network tcp whose writes have gone to its path.
func streamOnPath(t *testing.T) (adapter *ibvtest.Host, stream *Stream, server net.Conn) {
	adapter = ibvtest.NewFabric(t, ibvtest.Config{RetryTimeout: time.Minute}).Host(ip)
	t.Cleanup(testhost.Use(nil, adapter, rsock.StackConfig{MemoryLimit: 64 << 20}))
	ln, err := rnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	client, err := (&rnet.Dialer{NegotiationTimeout: time.Minute}).Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	server, err = ln.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	stream = NewStream(client.(rnet.Conn))
	t.Cleanup(stream.Reset)
	for stats := (rnet.ConnStats{}); stats.Carrier != "rdma"; stats, _ = rnet.StatsOf(client) {
		_, err = stream.Write([]byte{0})
		require.NoError(t, err)
		_, err = server.Read(make([]byte, 1))
		require.NoError(t, err)
	}
	return adapter, stream, server
}

func removeAdapter(t *testing.T, adapter *ibvtest.Host, stream *Stream) {
	adapter.Inject(ip, ibv.EventDeviceRemoved)
	require.Eventually(t, func() bool { return rnet.TransportOf(stream.conn) == rnet.TCP }, time.Minute, time.Millisecond)
}

// Read leaves such a connection uncorrected, so it must not do as Linux does.
func TestAResetThatAWriteGotIsNoEOFAfterAMove(t *testing.T) {
	adapter, stream, server := streamOnPath(t)
	removeAdapter(t, adapter, stream)
	Reset(server.(rnet.Conn))
	for err := error(nil); err == nil; {
		_, err = stream.Write([]byte{0})
	}
	_, err := stream.Read(make([]byte, 1))
	assert.True(t, IsReset(err), "%v", err)
}

func TestLastBytesWaitForASlowReaderAfterAMove(t *testing.T) {
	adapter, stream, server := streamOnPath(t)
	// The path takes more than the kernel will, and loses it.
	const size = 240 << 10
	adapter.Silence(ip, true)
	_, err := stream.Write(make([]byte, size))
	require.NoError(t, err)
	require.NoError(t, stream.conn.SetWriteBuffer(1))
	removeAdapter(t, adapter, stream)

	finished := make(chan error, 1)
	go func() { finished <- stream.FinishBeforeExit() }()
	select {
	case err := <-finished:
		require.FailNow(t, "finished with bytes that the kernel lacks", "%v", err)
	case <-time.After(2 * time.Second): // longer than a plain Close waits
	}
	n, err := io.Copy(io.Discard, server)
	assert.NoError(t, err)
	assert.EqualValues(t, size, n)
	assert.NoError(t, <-finished)
}
