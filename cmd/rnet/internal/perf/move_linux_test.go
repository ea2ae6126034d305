package perf

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/test/testhost"
	"github.com/rsock-go/rnet/rsock"
)

// The path is back by the end, so nothing but the counters shows that it was away.
func TestBytesOnTCPAreNotThePaths(t *testing.T) {
	ip := netip.MustParseAddr("192.0.2.1")
	adapter := ibvtest.NewFabric(t, ibvtest.Config{RetryTimeout: Patience}).Host(ip)
	defer testhost.Use(nil, adapter, rsock.StackConfig{MemoryLimit: 32 << 20})()
	ln, err := rnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer new(Server).Start(context.Background(), ln)()

	const size = 1000
	req := Request{Op: OpSink, Size: size, Duration: time.Minute}
	conn, err := open(t, TargetAt(endpoint.Address{Network: "tcp", HostPort: ln.Addr().String()}, endpoint.Options{}), req)
	require.NoError(t, err)
	defer conn.Close()
	f := &flow{conn: conn}
	writeUntilOn := func(carrier string) (stats rnet.ConnStats) {
		for ; stats.Carrier != carrier; stats, _ = rnet.StatsOf(conn) {
			_, err := conn.Write(make([]byte, size))
			require.NoError(t, err)
			f.bytes.Add(size)
		}
		return stats
	}
	trial, start := Trial{Mode: Throughput, Size: size}, time.Now()
	f.before = writeUntilOn("rdma")
	steady := trial.sum([]*flow{f}, start)
	assert.Equal(t, "rdma:sim0", steady.Path())
	assert.Zero(t, steady.TCPBytes)

	adapter.Inject(ip, ibv.EventDeviceRemoved)
	writeUntilOn("tcp")
	adapter.RestoreDevice(ip)
	writeUntilOn("rdma")
	moved := trial.sum([]*flow{f}, start)
	assert.Equal(t, "rdma:sim0+tcp", moved.Path())
	assert.EqualValues(t, 2, moved.Moves)
	assert.GreaterOrEqual(t, moved.TCPBytes, uint64(size))
}

// Only the server moves when it sends, so the client goes by the bytes.
func TestTheServersMoveShowsInItsBytes(t *testing.T) {
	after := rnet.ConnStats{TCPBytesSent: 7, TCPBytesReceived: 30}
	onTCP := Trial{Reverse: true}.tcpBytes(rnet.ConnStats{TCPBytesReceived: 10}, after)
	assert.Equal(t, "shm+tcp", distinct(carriers("shm", "shm", 1000, onTCP, 0)))
	assert.Equal(t, "shm", distinct(carriers("shm", "shm", 2000, onTCP, 0)))
}
