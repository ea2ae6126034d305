package negotiate

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

func TestLimitsReachTheirStacks(t *testing.T) {
	t.Setenv(settings.MemoryLimit.Name, "512M")
	t.Setenv(settings.UnreadLimit.Name, "1.5g")
	h := readEnvironment().newHost()
	assert.EqualValues(t, 512<<20, h.stacks[RDMA].cfg.MemoryLimit)
	assert.Zero(t, h.stacks[SHM].cfg.MemoryLimit)
	for _, transport := range fastTransports {
		assert.EqualValues(t, 3<<29, h.stacks[transport].cfg.UnreadLimit)
	}
}

func TestVariablesStandInForFields(t *testing.T) {
	t.Setenv(settings.Device.Name, "mlx5_0:2")
	t.Setenv(settings.Fabric.Name, "10.0.0.0/24=192.168.5.0/24")
	host := netip.MustParseAddrPort("10.0.0.7:80")

	var unset Options
	readEnvironment().complete(&unset)
	assert.Equal(t, ibv.Path{Device: "mlx5_0", Port: 2}, unset.Stream.Path)
	assert.Equal(t, "192.168.5.7:80", unset.addrOn(RDMA, host).String())
	assert.Equal(t, host, unset.addrOn(SHM, host))

	set := Options{FabricAddr: netip.Addr.Next}
	set.Stream.Path.Device = "rxe0"
	readEnvironment().complete(&set)
	assert.Equal(t, ibv.Path{Device: "rxe0"}, set.Stream.Path)
	assert.Equal(t, "10.0.0.8:80", set.addrOn(RDMA, host).String())
}

func TestEveryTransportCanBeNamed(t *testing.T) {
	for transport := range transportCount {
		t.Setenv(settings.Transports.Name, transport.String())
		excluded, err := new(Options).check(network{name: "tcp"})
		assert.NoError(t, err)
		var transports []Transport
		for allowed := range transportCount {
			if excluded[allowed] == nil {
				transports = append(transports, allowed)
			}
		}
		assert.Equal(t, []Transport{transport}, transports)
	}
}
