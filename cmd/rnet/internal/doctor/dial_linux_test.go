package doctor

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/test/testhost"
	"github.com/rsock-go/rnet/rsock"
)

func TestDialExplainsAFaultyPath(t *testing.T) {
	for name, c := range map[string]struct {
		packetLimit int
		tap         func(ibvtest.Message)
		why, fix    string
	}{
		"small MTU":  {packetLimit: 4096, why: "70000 bytes did not arrive", fix: "one MTU"},
		"bad driver": {tap: corrupt(200, 300), why: "200 bytes arrived changed", fix: "firmware"},
	} {
		for outcome, transports := range map[Code][]rnet.Transport{FellBack: nil, DialFailed: {rnet.RDMA}} {
			t.Run(name+"/"+string(outcome), func(t *testing.T) {
				ip := netip.MustParseAddr("192.0.2.1")
				adapter := ibvtest.NewFabric(t, ibvtest.Config{Tap: c.tap, RetryTimeout: 200 * time.Millisecond}).Host(ip)
				adapter.LimitPackets(ip, c.packetLimit)
				defer testhost.Use(nil, adapter, rsock.StackConfig{MemoryLimit: 32 << 20})()
				ln, err := rnet.Listen("tcp", "127.0.0.1:0")
				require.NoError(t, err)
				defer ln.Close()

				report := new(Report)
				report.CheckDial(t.Context(), endpoint.Address{Network: "tcp", HostPort: ln.Addr().String()}, endpoint.Options{Transports: transports})
				found := report.Findings[0]
				assert.Equal(t, outcome, found.Code)
				assert.Contains(t, found.Detail, c.why)
				assert.Contains(t, strings.Join(found.Fix, "\n"), c.fix)
				if outcome == FellBack {
					assert.Equal(t, "faulty", report.Dial.Reason)
				}
			})
		}
	}
}
