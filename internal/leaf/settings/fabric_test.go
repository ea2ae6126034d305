package settings

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAdapter(t *testing.T) {
	for typed, want := range map[string]Adapter{
		"mlx5_0": {"mlx5_0", 0}, ` "mlx5_0:1", `: {"mlx5_0", 1}, "rxe0/2": {"rxe0", 2}, "roceP1p1s0 : 255": {"roceP1p1s0", 255},
	} {
		got, err := ParseAdapter(typed)
		assert.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, typed := range []string{":1", "mlx5_0:", "mlx5_0:0", "mlx5_0:256", "mlx5_0:one", "mlx5_0 mlx5_1", "mlx5_0:1,mlx5_1:1", "^mlx5_0"} {
		_, err := ParseAdapter(typed)
		assert.ErrorContains(t, err, typed)
	}
}

func TestFabricMap(t *testing.T) {
	fabric, err := ParseFabricMap(`"10.0.0.1/23 = 192.168.4.0/23, 10.0.1.9=fd00::9 fd01::/112=172.16.0.0/16,"`)
	require.NoError(t, err)
	for host, want := range map[string]string{
		"10.0.0.7": "192.168.4.7", "::ffff:10.0.1.8": "192.168.5.8", "10.0.1.9": "fd00::9", "fd01::102%eth0": "172.16.1.2", "10.0.2.1": "invalid IP",
	} {
		assert.Equal(t, want, fabric.Addr(netip.MustParseAddr(host)).String())
	}
	for typed, want := range map[string]string{
		",": "empty", "10.0.0.0/24": "with = between", "a=b": "with = between", "10.0.0.1=10.0.0.2=10.0.0.3": "with = between",
		"10.0.0.0/24=10.1.0.0/16": "different sizes", "10.0.0.1=10.0.0.2,10.0.0.1=10.0.0.3": "twice",
	} {
		_, err := ParseFabricMap(typed)
		assert.ErrorContains(t, err, want, typed)
	}
}
