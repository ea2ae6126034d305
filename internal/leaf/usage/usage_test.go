package usage

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestParseStatus(t *testing.T) {
	status := "Name:\tbench\nGroups:\nVmLck:\t 4 kB\nVmPin:\t     128 kB\nVmRSS:\t    9000 kB\nThreads:\t7\n"
	assert.Equal(t, Held{Resident: 9000 << 10, Pinned: 128 << 10, Threads: 7}, parseStatus(status))
}

func TestCountShared(t *testing.T) {
	assert.EqualValues(t, 1, countShared("1000-2000 rw-p 0 00:00 0\n2000-3000 rw-s 0 00:01 9 /memfd:ring (deleted)\n"))
}
