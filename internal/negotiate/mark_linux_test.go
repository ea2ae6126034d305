package negotiate

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

func TestListenerWhoseKernelHidesMarksStopsTakingOffers(t *testing.T) {
	provider, err := shm.New(shm.Config{})
	require.NoError(t, err)
	p := newProcess(t, HostConfig{SHM: provider})
	p.arrivalTTL = func(*net.TCPConn, bool) int { return 1 }
	ln := p.listen(ListenConfig{})

	client, server := p.connect(ln, patient)
	requireReason(t, client, ReasonUnproven)
	requireExactStreams(t, client, server)

	client, server = p.connect(ln, patient)
	assert.ErrorIs(t, FallbackOf(client), wire.RefusedMarks)
	requireExactStreams(t, client, server)
}
