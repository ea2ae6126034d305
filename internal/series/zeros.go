package series

import (
	"math"
	"os"
	"slices"
	"strings"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/ibv"
)

// withUnused adds the devices that the process could use and has not yet. It
// loads no library and opens no device.
func withUnused(devices []rnet.DeviceStats, adapterDir string) []rnet.DeviceStats {
	add := func(transport rnet.Transport, name string) {
		same := func(d rnet.DeviceStats) bool { return d.Network == transport.String() && d.Name == name }
		if !slices.ContainsFunc(devices, same) {
			devices = append(devices, rnet.DeviceStats{Network: transport.String(), Name: name})
		}
	}
	add(rnet.SHM, "shm")
	adapters, _ := os.ReadDir(adapterDir) // most hosts have none
	for _, adapter := range adapters {
		add(rnet.RDMA, adapter.Name())
	}
	return devices
}

// otherStatus stands for the statuses that have only a number.
const otherStatus = "other"

var namedFailures = func() (names []string) {
	for status := range ibv.Status(math.MaxUint8) {
		if name := status.String(); status != ibv.StatusSuccess && !strings.HasPrefix(name, "status ") {
			names = append(names, name)
		}
	}
	return names
}()

// everyFailure returns the counts under the same keys, whatever has occurred.
func everyFailure(occurred map[string]uint64) map[string]uint64 {
	counts := map[string]uint64{otherStatus: 0}
	for _, name := range namedFailures {
		counts[name] = 0
	}
	for name, n := range occurred {
		if _, named := counts[name]; !named {
			name = otherStatus
		}
		counts[name] += n
	}
	return counts
}
