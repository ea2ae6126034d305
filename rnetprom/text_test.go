package rnetprom

import (
	"bytes"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/series"
)

// The rnet command writes the text itself. Both checks read it with Prometheus's parser.
func TestTheCommandsTextSaysWhatTheCollectorDoes(t *testing.T) {
	stats := unusedHost()
	odd := rnet.DeviceStats{Network: "rdma", Name: "a\"b\\n\nc{é},="}
	odd.BytesSent = 1<<53 - 1
	stats.Devices = append(stats.Devices, odd)
	families := series.Of(stats, t.TempDir())
	families[0].Help += "\n\\n \"quoted\""
	assert.NoError(t, testutil.CollectAndCompare(collector(func() []series.Family { return families }), bytes.NewReader(series.Text(families))))

	stats.Devices = append(stats.Devices, rnet.DeviceStats{Network: "rdma", Name: "not\xffUTF-8"})
	problems, err := promlint.New(bytes.NewReader(series.Text(series.Of(stats, t.TempDir())))).Lint()
	require.NoError(t, err)
	assert.Empty(t, problems)
}

func TestEverySeriesIsDocumented(t *testing.T) {
	page := operatingPage(t)
	for _, f := range series.Read() {
		assert.Contains(t, page, "`"+f.Name+"`")
	}
}
