package tcpinfo

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestMissingCountsDoNotPassForNoTraffic(t *testing.T) {
	info := unix.TCPInfo{State: unix.BPF_TCP_ESTABLISHED}
	_, ok := In(&info)
	assert.False(t, ok, "gVisor")

	info.Segs_in, info.Segs_out, info.Data_segs_out, info.Bytes_received = 3, 2, 1, 7
	_, ok = In(&info)
	assert.False(t, ok, "Linux 4.14")

	info.Bytes_sent = 5
	traffic, ok := In(&info)
	assert.True(t, ok)
	assert.Equal(t, Traffic{5, 7}, traffic)
}
