//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"unsafe"
	"weak"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

// A fakeRegistrar notes the flags of each registration, and refuses those in refused.
type fakeRegistrar struct {
	refused uint32
	errno   unix.Errno
	flags   []uint32
	mr      abi.MR
}

var registrar *fakeRegistrar

func (r *fakeRegistrar) register(flags uintptr) uintptr {
	if r.flags = append(r.flags, uint32(flags)); uint32(flags)&r.refused != 0 {
		*at[int32](lib.errnoLocation.call()) = int32(r.errno)
		return 0
	}
	return addrOf(&r.mr)
}

var (
	fakeRegMR      = purego.NewCallback(func(_, _, _, flags uintptr) uintptr { return registrar.register(flags) })
	fakeRegMRIOVA2 = purego.NewCallback(func(_, addr, _, iova, flags uintptr) uintptr {
		if iova != addr {
			return 0
		}
		return registrar.register(flags)
	})
)

func fakePD(t *testing.T, r *fakeRegistrar) *protectionDomain {
	d := fakeQP(t, fakeVerbs{grant: grantAll}).device
	replace(t, &registrar, r)
	lib.regMR.addr, lib.regMRIOVA2.addr, lib.deregMR.addr = fakeRegMR, fakeRegMRIOVA2, fakeSuccess
	return &protectionDomain{object{device: d}}
}

func TestOrderingIsRelaxedOnlyWhereNoPeerReaches(t *testing.T) {
	const relaxed, local = abi.IBV_ACCESS_RELAXED_ORDERING, abi.IBV_ACCESS_LOCAL_WRITE
	for name, c := range map[string]struct {
		access     ibv.Access
		refused    uint32
		oldLibrary bool
		want       []uint32
	}{
		"receives":       {access: ibv.AccessLocalWrite, want: []uint32{local | relaxed}},
		"sends":          {want: []uint32{relaxed}},
		"remote writes":  {access: ibv.AccessLocalWrite | ibv.AccessRemoteWrite, want: []uint32{local | abi.IBV_ACCESS_REMOTE_WRITE}},
		"remote reads":   {access: ibv.AccessRemoteRead, want: []uint32{abi.IBV_ACCESS_REMOTE_READ}},
		"atomics":        {access: ibv.AccessLocalWrite | ibv.AccessRemoteAtomic, want: []uint32{local | abi.IBV_ACCESS_REMOTE_ATOMIC}},
		"driver refuses": {access: ibv.AccessLocalWrite, refused: relaxed, want: []uint32{local | relaxed, local}},
		"old library":    {access: ibv.AccessLocalWrite, oldLibrary: true, want: []uint32{local}},
	} {
		t.Run(name, func(t *testing.T) {
			pd := fakePD(t, &fakeRegistrar{refused: c.refused, errno: unix.EINVAL})
			if c.oldLibrary {
				lib.regMRIOVA2.addr = 0
			}
			region, err := pd.AllocMR(100, c.access)
			require.NoError(t, err)
			require.NoError(t, region.Close())
			assert.Equal(t, c.want, registrar.flags)
		})
	}
}

func TestHeapMemoryLivesAsLongAsItsRegistration(t *testing.T) {
	pd := fakePD(t, &fakeRegistrar{})
	register := func() weak.Pointer[byte] {
		region, err := pd.RegisterMR(make([]byte, 1<<20), ibv.AccessLocalWrite)
		require.NoError(t, err)
		return weak.Make(&region.Bytes()[0])
	}
	memory := register()
	runtime.GC()
	require.NotNil(t, memory.Value(), "the program has dropped the region, but the adapter has not")
	for region := range borrowedRegions.Range {
		require.NoError(t, region.(ibv.MR).Close())
	}
	runtime.GC()
	assert.Nil(t, memory.Value())
}

func TestMemoryThatCannotBePinnedIsExplained(t *testing.T) {
	pd := fakePD(t, &fakeRegistrar{refused: abi.IBV_ACCESS_LOCAL_WRITE, errno: unix.EFAULT})
	_, err := pd.RegisterMR(heapBytes, ibv.AccessLocalWrite)
	require.ErrorIs(t, err, unix.EFAULT)
	require.ErrorContains(t, err, "writable")
	for range borrowedRegions.Range {
		t.Error("the memory is still held")
	}
}

func TestRegionsPreferTheAdaptersNode(t *testing.T) {
	policyAt := func(addr, flags uintptr) (policy int32, nodes nodeMask, errno unix.Errno) {
		_, _, errno = unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&policy)), uintptr(unsafe.Pointer(&nodes)), maxNodes+1, addr, flags, 0)
		return policy, nodes, errno
	}
	if policy, _, errno := policyAt(0, 0); errno != 0 || policy != unix.MPOL_DEFAULT {
		t.Skip("this process may not choose nodes, or has a policy")
	}
	for name, c := range map[string]struct {
		node, online, seccomp string
		placed                bool
	}{
		"two nodes":      {"0\n", "0-1\n", "0", true},
		"one node":       {"0\n", "0\n", "0", false},
		"unknown node":   {"-1\n", "0-1\n", "0", false},
		"software":       {"", "0-1\n", "0", false},
		"filtered":       {"0\n", "0,2\n", "2", false},
		"kernel refuses": {"1023\n", "0-1023\n", "0", false},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			write := func(name, text string) string {
				require.NoError(t, os.MkdirAll(filepath.Dir(dir+name), 0o700))
				require.NoError(t, os.WriteFile(dir+name, []byte(text), 0o600))
				return dir + name
			}
			write("/device/numa_node", c.node)
			replace(t, &onlineNodesFile, write("/online", c.online))
			replace(t, &threadStatusFile, write("/status", "Name:\tx\nSeccomp:\t"+c.seccomp+"\nSeccomp_filters:\t1\n"))
			pd := fakePD(t, &fakeRegistrar{})
			pd.device.node = nearNode(dir)
			region, err := pd.AllocMR(1<<16, ibv.AccessLocalWrite)
			require.NoError(t, err)
			defer region.Close()

			const ofAddress = 2 // MPOL_F_ADDR
			policy, nodes, errno := policyAt(addrOf(&region.Bytes()[1<<15]), ofAddress)
			require.Zero(t, errno)
			assert.Equal(t, c.placed, policy == unix.MPOL_PREFERRED && nodes == nodeMask{1})
		})
	}
}
