//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

const vendorMicrosoft, vendorOmniPath = 0x1414, 0x1175

// A fakeVerbs is a driver that makes and modifies QPs.
type fakeVerbs struct {
	vendor uint32
	// grant returns the inline size for a wish, or false to fail.
	grant func(wish uint32) (uint32, bool)
	qp    abi.QP
	// timeout is the ack timeout of the last modification.
	timeout uint8
}

var (
	verbs *fakeVerbs

	fakeVerbsEntries = map[*function]uintptr{
		&lib.queryDevice: purego.NewCallback(func(_, attr uintptr) uintptr {
			*at[abi.DeviceAttr](attr) = abi.DeviceAttr{VendorID: verbs.vendor, MaxQPWR: 16, MaxSGE: 2}
			return 0
		}),
		&lib.createQP: purego.NewCallback(func(_, attr uintptr) uintptr {
			var ok bool
			if at[abi.QPInitAttr](attr).MaxInline, ok = verbs.grant(at[abi.QPInitAttr](attr).MaxInline); !ok {
				return 0
			}
			return addrOf(&verbs.qp)
		}),
		&lib.modifyQP: purego.NewCallback(func(_, attr uintptr) uintptr {
			verbs.timeout = at[abi.QPAttr](attr).AckTimeout
			return 0
		}),
		&lib.initQPAttr: fakeSuccess,
		&lib.destroyQP:  fakeSuccess,
	}
	fakeSuccess = purego.NewCallback(func() uintptr { return 0 })
)

func grantAll(wish uint32) (uint32, bool) { return wish, true }

func grantUpTo(limit uint32) func(uint32) (uint32, bool) {
	return func(wish uint32) (uint32, bool) { return wish, wish <= limit }
}

// fakeQP returns a QP with an SRQ, made with a wish for 200 bytes inline.
func fakeQP(t *testing.T, v fakeVerbs) *queuePair {
	require.NoError(t, mapScratch())
	replace(t, &verbs, &v)
	replace(t, &lib, lib)
	_, err := openLibrary("libc.so.6", map[string]*function{"__errno_location": &lib.errnoLocation})
	require.NoError(t, err)
	for entry, fake := range fakeVerbsEntries {
		entry.addr = fake
	}
	d := &device{context: &abi.Context{Device: &abi.Device{}}, queues: map[uintptr]func(int32){}}
	d.Retain()
	require.NoError(t, d.queryAttr())
	q, err := (&protectionDomain{object{device: d}}).createQP(ibv.QPConfig{
		CQ: &completionQueue{object: object{device: d}}, SRQ: &sharedReceiveQueue{object: object{device: d}}, SendDepth: 1, Inline: 200,
	}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, q.Close()) })
	return q
}

func TestInlineRoomIsBelievedOnlyOfKnownDrivers(t *testing.T) {
	for name, c := range map[string]struct {
		fakeVerbs
		want int
	}{
		"mlx5":                 {fakeVerbs{vendor: vendorMellanoxOUI, grant: func(uint32) (uint32, bool) { return 252, true }}, 252},
		"irdma":                {fakeVerbs{vendor: vendorIntel, grant: grantUpTo(101)}, 64},
		"hfi1":                 {fakeVerbs{vendor: vendorOmniPath, grant: func(uint32) (uint32, bool) { return 0, true }}, 0},
		"MANA":                 {fakeVerbs{vendor: vendorMicrosoft, grant: grantAll}, 0},
		"MANA with no vendor":  {fakeVerbs{grant: grantAll}, 0},
		"unknown and generous": {fakeVerbs{vendor: 1, grant: func(uint32) (uint32, bool) { return 64, true }}, 0},
		"known, without any":   {fakeVerbs{vendor: vendorChelsio, grant: grantUpTo(0)}, 0},
	} {
		t.Run(name, func(t *testing.T) { assert.Equal(t, c.want, fakeQP(t, c.fakeVerbs).MaxInline()) })
	}
}

func TestQPGetsTheAckTimeoutWithoutTheKernelsHelp(t *testing.T) {
	q := fakeQP(t, fakeVerbs{grant: grantAll})
	e := &endpoint{id: &cmID{}, path: ibv.Path{AckTimeout: time.Second}}
	require.NoError(t, e.startQP(q, ibv.ConnParams{}, nil))
	assert.EqualValues(t, 18, verbs.timeout)
}

func TestFlushWaitsLongOnlyForAnEventThatIsDue(t *testing.T) {
	const never = time.Hour
	type flush struct{ event, takes time.Duration }
	for name, c := range map[string]struct {
		vendor  uint32
		flushes []flush
	}{
		"mlx5 is waited for":                {vendorMellanoxOUI, []flush{{lastWQEWait / 2, lastWQEWait / 2}}},
		"until it fails to send":            {vendorMellanoxOUI, []flush{{never, lastWQEWait}, {never, lastWQEGrace}}},
		"qedr is not":                       {vendorQLogic, []flush{{never, lastWQEGrace}}},
		"nor bnxt_re, after a stray event":  {vendorBroadcom, []flush{{0, 0}, {never, lastWQEGrace}}},
		"an unknown one, once it has shown": {1, []flush{{never, lastWQEGrace}, {0, 0}, {lastWQEWait / 2, lastWQEWait / 2}}},
	} {
		t.Run(name, func(t *testing.T) {
			d := fakeQP(t, fakeVerbs{vendor: c.vendor, grant: grantAll}).device
			synctest.Test(t, func(t *testing.T) {
				for _, f := range c.flushes {
					q := &queuePair{object: object{device: d}, shared: true, lastWQE: make(chan struct{})}
					start := time.Now()
					require.NoError(t, q.Flush())
					require.Zero(t, time.Since(start), "a QP that never started has taken nothing")

					require.NoError(t, q.modify(&abi.QPAttr{State: abi.IBV_QPS_RTR}, abi.IBV_QP_STATE))
					event := time.AfterFunc(f.event, func() { q.onAsync(abi.IBV_EVENT_QP_LAST_WQE_REACHED) })
					require.NoError(t, q.Flush())
					assert.Equal(t, f.takes, time.Since(start))
					event.Stop()
				}
			})
		})
	}
}
