package rnet_test

import (
	"maps"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
)

func TestFallbackErrorGivesTheReasonAndEachCause(t *testing.T) {
	skipOnRealDevice(t)
	ln := listen(t, rnet.ListenConfig{Transports: []rnet.Transport{rnet.TCP}}, "tcp", "127.0.0.1:0")
	client, server := connect(t, rnet.Dialer{Transports: []rnet.Transport{rnet.SHM, rnet.TCP}}, "tcp", ln.Addr().String(), ln)

	var why *rnet.FallbackError
	require.ErrorAs(t, rnet.FallbackReason(client), &why)
	assert.Equal(t, rnet.ReasonRefused, why.Reason())
	assert.ErrorIs(t, why.Cause(rnet.SHM), syscall.ECONNREFUSED)
	assert.EqualError(t, why.Cause(rnet.RDMA), "excluded by the Transports option")
	assert.NoError(t, why.Cause(rnet.TCP))

	require.ErrorAs(t, rnet.FallbackReason(server), &why)
	assert.Equal(t, rnet.ReasonRestricted, why.Reason())

	_, err := (&rnet.Dialer{Transports: []rnet.Transport{rnet.SHM}}).Dial("tcp", ln.Addr().String())
	require.ErrorAs(t, err, &why, "a dial that may not fall back")
	assert.Equal(t, rnet.ReasonRefused, why.Reason())
}

func TestEveryCountedReasonHasAConstant(t *testing.T) {
	var names []string
	for _, reason := range []rnet.Reason{
		rnet.ReasonRestricted, rnet.ReasonRemote, rnet.ReasonUnavailable, rnet.ReasonNoRoute, rnet.ReasonUnannounced, rnet.ReasonRefused,
		rnet.ReasonIPsec, rnet.ReasonDenied, rnet.ReasonUnanswered, rnet.ReasonNoMemory, rnet.ReasonUnproven, rnet.ReasonFailed,
		rnet.ReasonBrief, rnet.ReasonFaulty,
	} {
		names = append(names, string(reason))
	}
	assert.ElementsMatch(t, names, slices.Collect(maps.Keys(rnet.ReadStats().Fallbacks)))
}

func TestRefusalsCanBeMatched(t *testing.T) {
	skipOnRealDevice(t)
	nobody := rnet.ListenConfig{Admit: func(netip.AddrPort) bool { return false }}
	for network, want := range map[string]error{"shm": rnet.ErrNotAdmitted, "tcp": rnet.ErrListenerOnTCP} {
		_, err := rnet.Dial("shm", listen(t, nobody, network, "127.0.0.1:0").Addr().String())
		assert.ErrorIs(t, err, want)
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	}
}

func TestAdmitIsAskedAboutTheHostAndThenTheConnection(t *testing.T) {
	skipOnRealDevice(t)
	asked := make(chan netip.AddrPort, 8)
	ln := listen(t, rnet.ListenConfig{Admit: func(peer netip.AddrPort) bool { asked <- peer; return true }}, "tcp", "127.0.0.1:0")
	client, _ := connect(t, rnet.Dialer{}, "tcp", ln.Addr().String(), ln)
	require.Len(t, asked, 2)
	assert.Equal(t, "127.0.0.1:0", (<-asked).String())
	assert.Equal(t, client.LocalAddr().String(), (<-asked).String())
}
