package endpoint

import (
	"io"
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

func TestLastBytesWaitForASlowReaderAfterAMove(t *testing.T) {
	ip := netip.MustParseAddr("192.0.2.1")
	adapter := ibvtest.NewFabric(t, ibvtest.Config{RetryTimeout: time.Minute}).Host(ip)
	defer testhost.Use(nil, adapter, rsock.StackConfig{MemoryLimit: 64 << 20})()
	ln, err := rnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	client, err := (&rnet.Dialer{NegotiationTimeout: time.Minute}).Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	server, err := ln.Accept()
	require.NoError(t, err)
	defer server.Close()
	stream := NewStream(client.(rnet.Conn))
	for stats := (rnet.ConnStats{}); stats.Carrier != "rdma"; stats, _ = rnet.StatsOf(client) {
		_, err = stream.Write([]byte{0})
		require.NoError(t, err)
		_, err = server.Read(make([]byte, 1))
		require.NoError(t, err)
	}

	// The path takes more than the kernel will, and loses it.
	const size = 240 << 10
	adapter.Silence(ip, true)
	_, err = stream.Write(make([]byte, size))
	require.NoError(t, err)
	require.NoError(t, client.(rnet.Conn).SetWriteBuffer(1))
	adapter.Inject(ip, ibv.EventDeviceRemoved)
	require.Eventually(t, func() bool { return rnet.TransportOf(client) == rnet.TCP }, time.Minute, time.Millisecond)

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
