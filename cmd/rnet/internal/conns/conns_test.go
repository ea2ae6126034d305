package conns

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRates(t *testing.T) {
	then := time.Now()
	now, longAgo := then.Add(2*time.Second), then.Add(-time.Hour)
	conn := func(local string, started, counted time.Time, written uint64) Conn {
		return Conn{Local: local, Started: started, counted: counted, Written: &written, Read: new(uint64)}
	}
	earlier := &Report{Time: then, Conns: []Conn{conn("lasting", longAgo, then, 100), conn("reused", longAgo, then, 100), {Local: "was stopped", Started: longAgo}}}
	report := &Report{Time: now, Conns: []Conn{
		conn("lasting", longAgo, now, 300), conn("reused", then.Add(time.Second), now, 50),
		conn("was stopped", longAgo, now, 500), conn("was not seen", longAgo, now, 500),
	}}
	report.AddRates(earlier)
	var rates []*float64
	for _, c := range report.Conns {
		rates = append(rates, c.WriteRate)
	}
	assert.Equal(t, []*float64{new(100.0), new(25.0), nil, nil}, rates)
}

func TestATableSaysWhyWritesTakeTCP(t *testing.T) {
	for want, c := range map[string]Conn{
		`failed (rdma: \x1b[2J\tgone)`: {Transport: "tcp", Reason: "failed", Why: "rdma: \x1b[2J\tgone", LastMove: "failed"},
		"refused":                      {Transport: "tcp", Reason: "refused"},
		"moved (silent)":               {Transport: "rdma", LastMove: "silent"},
		"not switched yet":             {Transport: "shm"},
	} {
		c.Name, c.Carrier = "a b", "tcp"
		c.Written, c.Read, c.TCPWritten, c.TCPRead = new(uint64(3<<19)), new(uint64), new(uint64(3<<17)), new(uint64)
		var table strings.Builder
		require.NoError(t, (&Report{Conns: []Conn{c}}).Print(&table))
		assert.Regexp(t, `\na\\x20b .* 1.5MiB +0B +25% `, table.String())
		assert.True(t, strings.HasSuffix(table.String(), "  "+want+"\n"), table.String())
	}
}
