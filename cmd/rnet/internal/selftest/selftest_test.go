package selftest

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/doctor"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testhost"
	"github.com/rsock-go/rnet/rsock"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

// memory stands in for the machine's own RLIMIT_MEMLOCK.
const memory = 8 << 20

func runOn(t *testing.T, fabric ibvtest.Config) (*Report, map[string]Check) {
	fabric.RetryTimeout = time.Minute // on a busy machine the default beats a peer's disconnect
	adapter := ibvtest.NewFabric(t, fabric).Host(netip.MustParseAddr("192.0.2.1"))
	defer testhost.Use(nil, adapter, rsock.StackConfig{MemoryLimit: memory})()
	noSRQ, err := rsock.NewStack(adapter, rsock.StackConfig{NoSRQ: true, MemoryLimit: memory})
	require.NoError(t, err)
	defer noSRQ.Close()

	cfg := Config{Transport: rnet.RDMA, Host: new(doctor.Report), NoSRQ: noSRQ, Bytes: 1 << 20, Conns: 4, Duration: time.Millisecond}
	byName := map[string]Check{}
	return cfg.Alone(t.Context(), func(c Check) { byName[c.Name] = c }), byName
}

func TestSoundAdapterPasses(t *testing.T) {
	report, checks := runOn(t, ibvtest.Config{})
	assert.True(t, report.Passed, "%v", report.Checks)
	assert.Equal(t, doctor.OK, checks["many connections, no SRQ"].Status)
	assert.Len(t, report.Figures, 6)
}

func TestCorruptingAdapterFails(t *testing.T) {
	report, checks := runOn(t, ibvtest.Config{Tap: func(m ibvtest.Message) {
		if m.Op == ibv.OpSend && len(m.Data) > 12_000 {
			m.Data[12_000]++
		}
	}})
	assert.False(t, report.Passed)
	assert.Contains(t, checks["hashed transfer"].Error, "SHA-256")
	assert.Contains(t, checks["half-close, no SRQ"].Error, "data check failed")
	assert.Equal(t, doctor.OK, checks["reset"].Status)
}
