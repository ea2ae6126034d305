package ibvtest

import (
	"net/netip"
	"testing"

	"github.com/rsock-go/rnet/ibv"
)

// A Rig is what [RunSuite] tests. The two providers may be the same.
type Rig struct {
	Client, Server ibv.Provider
	// Addr is where Server listens and Client dials.
	Addr netip.Addr
}

// RunSuite checks a provider against the contract of package ibv. Each case is
// a subtest with a rig of its own, and is skipped if the device lacks what it
// needs. The cases run one at a time and make about 50 connections in all.
func RunSuite(t *testing.T, newRig func(t *testing.T) Rig) {
	t.Helper()
	for _, c := range suiteCases() {
		t.Run(c.name, func(t *testing.T) { c.run(newFixture(t, newRig(t))) })
	}
}

type suiteCase struct {
	name string
	run  func(*fixture)
}

func suiteCases() []suiteCase {
	return []suiteCase{
		{"Connect", checkConnect},
		{"Reject", checkReject},
		{"UnansweredRequest", checkUnansweredRequest},
		{"NobodyListens", checkNobodyListens},
		{"PortInUse", checkPortInUse},
		{"CancelConnect", checkCancelConnect},
		{"Backlog", checkBacklog},
		{"ListenerClose", checkListenerClose},
		{"DisconnectAfterData", checkDisconnectAfterData},

		{"SendRecv", checkSendRecv},
		{"Gather", checkGather},
		{"Inline", checkInline},
		{"Signaling", checkSignaling},
		{"Probe", checkProbe},
		{"SRQ", checkSRQ},
		{"SRQLimit", checkSRQLimit},
		{"RNRWait", checkRNRWait},
		{"RNRRetryExceeded", checkRNRRetryExceeded},
		{"TooLong", checkTooLong},
		{"Flush", checkFlush},
		{"Wait", checkWait},
		{"NoAllocations", checkNoAllocations},

		{"Capabilities", checkCapabilities},
		{"LocalAddrs", checkLocalAddrs},
		{"WaitCompletions", checkWaitCompletions},
		{"MRPool", checkMRPool},
		{"RegisterSlice", checkRegisterSlice},
		{"RegisterFile", checkRegisterFile},
		{"Manual", checkManual},
		{"Resize", checkResize},
		{"WriteRead", checkWriteRead},
		{"Atomics", checkAtomics},

		{"WrongKey", refusal{op: ibv.OpWrite, keyFlip: 0x55, want: ibv.StatusRemoteAccess}.check},
		{"OutOfRange", refusal{op: ibv.OpWrite, offset: targetSize - 4, want: ibv.StatusRemoteAccess}.check},
		{"WrongKeyRead", refusal{op: ibv.OpRead, keyFlip: 0x55, want: ibv.StatusRemoteAccess}.check},
		{"WrongKeyAtomic", refusal{op: ibv.OpFetchAdd, keyFlip: 0x55, want: ibv.StatusRemoteAccess}.check},
		{"OutOfRangeRead", refusal{op: ibv.OpRead, offset: targetSize - 4, want: ibv.StatusRemoteAccess}.check},
		{"OutOfRangeAtomic", refusal{op: ibv.OpCompareSwap, offset: targetSize, want: ibv.StatusRemoteAccess}.check},
		{"DeregisteredKey", refusal{op: ibv.OpRead, deregister: true, want: ibv.StatusRemoteAccess}.check},
		{"NoWriteAccess", refusal{op: ibv.OpWrite, withheld: ibv.AccessRemoteWrite, want: ibv.StatusRemoteAccess}.check},
		{"NoReadAccess", refusal{op: ibv.OpRead, withheld: ibv.AccessRemoteRead, want: ibv.StatusRemoteAccess}.check},
		{"NoAtomicAccess", refusal{op: ibv.OpFetchAdd, withheld: ibv.AccessRemoteAtomic, want: ibv.StatusRemoteAccess}.check},
		{"MisalignedAtomic", refusal{op: ibv.OpFetchAdd, offset: 4, want: ibv.StatusRemoteInvalidRequest}.check},
	}
}
