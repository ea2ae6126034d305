package negotiate

import (
	"testing"

	"github.com/stretchr/testify/assert"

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
