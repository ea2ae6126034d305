//go:build linux

package rnet_test

import (
	"bytes"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
)

// connectOver returns the two ends of a connection that may use only these transports.
func connectOver(t *testing.T, transports ...rnet.Transport) (client, server net.Conn) {
	ln, err := rnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	dialer := rnet.Dialer{Transports: transports, NegotiationTimeout: patience}
	client, err = dialer.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	server, err = ln.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { server.Close() })
	return client, server
}

func TestStatsAgreeWithATransfer(t *testing.T) {
	const size = 100_003
	client, server := connectOver(t, rnet.SHM)
	sentBefore, _ := rnet.StatsOf(client)
	receivedBefore, _ := rnet.StatsOf(server)
	_, err := client.Write(make([]byte, size))
	require.NoError(t, err)
	_, err = io.ReadFull(server, make([]byte, size))
	require.NoError(t, err)

	sent, ok := rnet.StatsOf(client)
	require.True(t, ok)
	received, _ := rnet.StatsOf(server)
	assert.EqualValues(t, size, sent.BytesSent-sentBefore.BytesSent)
	assert.EqualValues(t, size, received.BytesReceived-receivedBefore.BytesReceived)
	assert.EqualValues(t, 2, sent.SegmentsSent-sentBefore.SegmentsSent)
	assert.Equal(t, received.QP, sent.PeerQP)
	assert.Equal(t, client.RemoteAddr().String(), sent.Remote)

	var listed []string
	for _, conn := range rnet.LiveConns(1 << 20) {
		listed = append(listed, conn.Local)
	}
	assert.Contains(t, listed, client.LocalAddr().String())
	assert.Len(t, rnet.LiveConns(1), 1)
}

type lockedBuffer struct {
	sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.Lock()
	defer b.Unlock()
	return b.text.String()
}

func TestFallbackIsCountedAndLogged(t *testing.T) {
	var log lockedBuffer
	rnet.SetLogger(slog.New(slog.NewTextHandler(&log, nil)))
	defer rnet.SetLogger(nil)
	before := rnet.ReadStats().Fallbacks["restricted"]

	client, _ := connectOver(t, rnet.TCP)
	_, ok := rnet.StatsOf(client)
	assert.False(t, ok)
	assert.Greater(t, rnet.ReadStats().Fallbacks["restricted"], before)
	// The record comes from a goroutine of its own.
	assert.Eventually(t, func() bool { return strings.Contains(log.String(), "reason=restricted") }, patience, time.Millisecond)
}

func TestAllSharedMemoryPeersAreOneDevice(t *testing.T) {
	client, _ := connectOver(t, rnet.SHM)
	stats, _ := rnet.StatsOf(client)
	assert.Equal(t, "shm", stats.Device, "a name for each peer would add series without bound")
}
