//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// A fakeECE is one end's libraries. Like mlx5, it settles the options that were set
// in the next change of state, and reports none until then.
type fakeECE struct {
	vendor, supported  uint32
	noQuery, noSet     bool
	remote, sent       abi.ECE
	pending            *uint32
	reported, onceLive uint32
}

var (
	theECE *fakeECE

	fakeECEEntries = map[*function]uintptr{
		&lib.queryECE: purego.NewCallback(func(_, ece uintptr) uintptr {
			if theECE.noQuery {
				return uintptr(unix.EOPNOTSUPP)
			}
			*at[abi.ECE](ece) = abi.ECE{Vendor: theECE.vendor, Options: theECE.reported}
			return 0
		}),
		&lib.setECE: purego.NewCallback(func(_, ece uintptr) uintptr {
			if theECE.noSet || at[abi.ECE](ece).Vendor != theECE.vendor {
				return uintptr(unix.EINVAL)
			}
			theECE.pending, theECE.reported = new(at[abi.ECE](ece).Options), 0
			return 0
		}),
		&lib.modifyQP: purego.NewCallback(func(_, attr uintptr) uintptr {
			if theECE.pending != nil {
				theECE.reported, theECE.pending = *theECE.pending&theECE.supported, nil
			}
			if at[abi.QPAttr](attr).State == abi.IBV_QPS_RTR {
				theECE.onceLive = theECE.reported
			}
			return 0
		}),
		&lib.getRemoteECE: purego.NewCallback(func(_, ece uintptr) uintptr {
			*at[abi.ECE](ece) = theECE.remote
			return 0
		}),
		&lib.setLocalECE: purego.NewCallback(func(_, ece uintptr) uintptr {
			theECE.sent = *at[abi.ECE](ece)
			return 0
		}),
		&lib.establish: fakeSuccess,
	}
)

func TestECEIsAgreedAndNeverFailsAConnection(t *testing.T) {
	const ours, theirs = 0x15b3, 0x1234
	for name, c := range map[string]struct {
		dialer, acceptor fakeECE
		oldLibrary       bool
		offer, agreed    uint32
	}{
		"both have it":      {dialer: fakeECE{vendor: ours}, acceptor: fakeECE{vendor: ours}, offer: 0b011, agreed: 0b010},
		"another vendor":    {dialer: fakeECE{vendor: ours}, acceptor: fakeECE{vendor: theirs}, offer: 0b011},
		"acceptor lacks it": {dialer: fakeECE{vendor: ours}, acceptor: fakeECE{noQuery: true}, offer: 0b011},
		"acceptor refuses":  {dialer: fakeECE{vendor: ours}, acceptor: fakeECE{vendor: ours, noSet: true}, offer: 0b011},
		"dialer lacks it":   {dialer: fakeECE{noQuery: true}, acceptor: fakeECE{vendor: ours}},
		"old library":       {dialer: fakeECE{vendor: ours}, acceptor: fakeECE{vendor: ours}, oldLibrary: true},
	} {
		t.Run(name, func(t *testing.T) {
			q := fakeQP(t, fakeVerbs{grant: grantAll})
			for entry, fake := range fakeECEEntries {
				entry.addr = fake
			}
			if c.oldLibrary {
				lib.getRemoteECE.addr, lib.setLocalECE.addr = 0, 0
			}
			dialer, acceptor := &c.dialer, &c.acceptor
			dialer.supported, dialer.reported, acceptor.supported, acceptor.reported = 0b011, 0b011, 0b110, 0b110
			e := &endpoint{id: &cmID{}, device: q.device}

			replace(t, &theECE, dialer)
			require.NoError(t, e.introduceQP(q))
			assert.Equal(t, c.offer, dialer.sent.Options)

			theECE, acceptor.remote = acceptor, dialer.sent
			require.NoError(t, e.introduceQP(q))

			// rdma_accept answers in the name of the request's vendor.
			theECE, dialer.remote = dialer, abi.ECE{Vendor: dialer.sent.Vendor, Options: acceptor.sent.Options}
			require.NoError(t, e.complete(q, ibv.ConnParams{}, cmEvent{kind: abi.RDMA_CM_EVENT_CONNECT_RESPONSE}))
			if c.offer != 0 {
				assert.Equal(t, c.agreed, acceptor.sent.Options)
				assert.Equal(t, c.agreed, dialer.onceLive)
			}
		})
	}
}
