//go:build linux

package trial

import (
	"encoding/json"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

func figure(t *testing.T, result Result, unit stats.Unit) float64 {
	t.Helper()
	value, measured := result.Figures.Get(unit)
	require.True(t, measured, "no %s in %v", unit, result.Figures)
	return value
}

func TestFleet(t *testing.T) {
	t.Parallel()
	result := requireMeasured(t, brief("fleet-4", "shm"))
	assert.Equal(t, 4.0, figure(t, result, "on-shm"))
	for _, unit := range []stats.Unit{"vm-B/client", "fds/client", "goroutines/client", "rtt-ns", "rtt-alone-ns", "B/s", "alone-B/s", "first-64-ns", "first-1m-ns"} {
		assert.Positive(t, figure(t, result, unit), unit)
	}
}

func TestUlimitIsWhatEndsTheClients(t *testing.T) {
	t.Parallel()
	few, more := requireMeasured(t, brief("ulimit-20", "tcp")), requireMeasured(t, brief("ulimit-24", "tcp"))
	assert.Equal(t, 4.0, figure(t, more, "served")-figure(t, few, "served"))
	assert.Less(t, figure(t, few, "served"), 20.0)
	assert.Zero(t, figure(t, few, "on-shm"))
}

func TestAMemberThatWaitsForItsServerEndsWithItsParent(t *testing.T) {
	ln, err := net.Listen("tcp", loopback+":0")
	require.NoError(t, err)
	defer func() { _ = ln.Close() }()
	member, err := startMember()
	require.NoError(t, err)
	order := `{"Contender": "tcp", "Address": "` + ln.Addr().String() + `", "Trips": 1, "Size": 64}`
	require.NoError(t, child.Send(member.Channel, json.RawMessage(order)))
	conn, err := ln.Accept()
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	_, err = io.ReadFull(conn, make([]byte, 64))
	require.NoError(t, err)
	assert.NoError(t, member.Close(), "it had to be killed")
}
