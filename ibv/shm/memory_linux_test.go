package shm

import (
	"errors"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/leaf/race"
)

// strictProvider behaves as on a host with vm.overcommit_memory=2.
func strictProvider() *Provider {
	p := newProvider()
	p.strictOvercommit = func() (bool, error) { return true, nil }
	return p
}

func listenWith(t *testing.T, p *Provider) ibv.Listener {
	ln := must(p.Listen(anyLoopback, ibv.ListenOptions{}))
	t.Cleanup(func() { _ = ln.Close() })
	return ln
}

// allocated counts the bytes of a mapping whose pages exist.
func allocated(mapping []byte) (bytes int) {
	page := os.Getpagesize()
	states := make([]byte, roundUp(len(mapping), page)/page)
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, address(mapping), uintptr(len(mapping)), uintptr(unsafe.Pointer(&states[0]))); errno != 0 {
		panic(errno)
	}
	for _, state := range states {
		bytes += int(state&1) * page
	}
	return bytes
}

func TestStrictHostCommitsPagesAndNobodyCanPunchThem(t *testing.T) {
	// The listener chooses the version, and a dialer follows.
	for _, dialer := range []*Provider{strictProvider(), newProvider()} {
		r := newRigWith(t, dialer, listenWith(t, strictProvider()))
		r.carries()
		for _, s := range []*side{r.dialer, r.server} {
			for _, pages := range [][]byte{s.own.headerPages, s.peer.headerPages, s.mr.Bytes(), s.peer.arena[:arenaStep]} {
				require.ErrorIs(t, unix.Madvise(pages, unix.MADV_REMOVE), syscall.EPERM)
				require.Equal(t, len(pages), allocated(pages))
			}
		}
		used := must(r.dialer.pd.AllocMR(1, ibv.AccessLocalWrite))
		used.Bytes()[0] = 1
		require.NoError(t, used.Close())
		again := must(r.dialer.pd.AllocMR(1, ibv.AccessLocalWrite))
		require.Zero(t, again.Bytes()[0])
		require.NoError(t, again.Close())
	}
}

func TestElsewhereAnIdleLinkHoldsOnlyAFewPages(t *testing.T) {
	r := newRig(t)
	r.connect(endless)
	for _, s := range []*side{r.dialer, r.server} {
		assert.LessOrEqual(t, allocated(s.own.headerPages), 5*os.Getpagesize())
		assert.Zero(t, allocated(s.own.arena))
	}
	mr := must(r.dialer.pd.AllocMR(4<<20, ibv.AccessLocalWrite))
	mr.Bytes()[0] = 1
	require.NoError(t, mr.Close())
	assert.Zero(t, allocated(r.dialer.own.arena))
}

func TestStrictHostRefusesMemoryThatCanBePunched(t *testing.T) {
	_, err := strictProvider().Resolve(bounded(t), listenWith(t, newProvider()).Addr(), ibv.DialOptions{})
	require.ErrorIs(t, err, syscall.EPROTONOSUPPORT)

	own, memfd, err := createRegion(maxArenaSize, 0, regionSeals) // too late for another seal
	require.NoError(t, err)
	own.unmap()
	defer closeAll(memfd)
	offer := hello{versions: versions{committedVersion, committedVersion}}.encode()
	require.ErrorContains(t, meet(t, offer, memfd), "open to holes")
}

// Each allowance lets the set-up go one step further.
func TestHostThatCommitsNoMoreRefusesWhatIsNew(t *testing.T) {
	var allowance atomic.Int32
	stingy := strictProvider()
	stingy.commit = func(pages []byte) error {
		if allowance.Add(-1) < 0 {
			return commit(truncatedFile(t, 2*os.Getpagesize()))
		}
		return commit(pages)
	}
	const steps = 3
	for _, c := range []struct {
		dialer, listener *Provider
		suffix           string
	}{{stingy, strictProvider(), ""}, {strictProvider(), stingy, " at the shm listener"}} {
		ln := listenWith(t, c.listener)
		for step := range int32(steps) {
			allowance.Store(step)
			_, err := c.dialer.Resolve(bounded(t), ln.Addr(), ibv.DialOptions{})
			requireLimit(t, err, commitLimit.Name+c.suffix, "vm.overcommit_ratio")
		}
	}

	allowance.Store(steps + 1)
	r := newRigWith(t, stingy, listenWith(t, strictProvider()))
	r.connect(endless)
	_, err := r.dialer.pd.AllocMR(1, ibv.AccessLocalWrite)
	requireLimit(t, err, commitLimit.Name, "vm.overcommit_ratio")
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.Equal(t, []span{{len(r.dialer.mr.Bytes()), maxArenaSize}}, r.dialer.memory.free)
	r.carries()
}

func TestOldKernelsCommitByTouching(t *testing.T) {
	own, memfd, err := createRegion(maxArenaSize, 0, regionSeals)
	require.NoError(t, err)
	closeAll(memfd)
	defer own.unmap()
	own.arena[0] = 7
	require.True(t, touch(own.arena[:arenaStep]))
	require.GreaterOrEqual(t, allocated(own.arena), arenaStep)
	require.EqualValues(t, 7, own.arena[0])
	require.False(t, touch(truncatedFile(t, 2*os.Getpagesize())))
	require.False(t, debug.SetPanicOnFault(false))
}

// Taking away access stands in for a hole that the host will not fill.
func TestReceiveBufferThatFaultsEndsThatLinkOnly(t *testing.T) {
	for name, c := range map[string]struct {
		size   int
		queued bool
	}{"at the sender": {1000, false}, "at a queued send": {1000, true}, "at the receiver": {10, false}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			a, _ := r.connect(endless)
			victim, view := r.dialer, r.dialer.peer.arena
			if c.size <= slotPayload {
				victim, view = r.server, r.server.own.arena
			}
			require.NoError(t, unix.Mprotect(view[:arenaStep], unix.PROT_NONE))
			if !c.queued {
				r.server.post(0, 1)
			}
			r.dialer.send(a, 0, 0, make([]byte, c.size))
			r.server.post(1, 1)
			require.Empty(t, r.server.pollOnce())
			requireLimit(t, receiveFrom(t, victim.removed).Cause, commitLimit.Name, "vm.overcommit_ratio")
			newRigOn(t, r.listener).carries()
		})
	}
}

// sharedUsage sums the resident and the locked KiB of this process's regions.
func sharedUsage() (resident, locked uint64) {
	var ours bool
	var size uint64
	for line := range strings.Lines(string(must(os.ReadFile("/proc/self/smaps")))) {
		switch field, _, _ := strings.Cut(line, " "); {
		case !strings.HasSuffix(field, ":"):
			ours = strings.Contains(line, "memfd:rnet-shm")
		case ours && field == "Size:":
			size = numbers(line)[0]
		case ours && field == "Rss:":
			resident += numbers(line)[0]
		case ours && field == "VmFlags:" && strings.Contains(line, " lo"):
			locked += size
		}
	}
	return resident, locked
}

// The user namespace takes away root's exemption from RLIMIT_MEMLOCK.
func TestRegionFitsTheLimitAfterMlockall(t *testing.T) {
	if !alone(t, mappedAs(0, os.Geteuid())) {
		return
	}
	// The runtime dies if it needs a mapping while the limit is low.
	runtime.KeepAlive(make([]byte, 8<<20))
	runtime.GC()
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	create := func(limit uint64) (region, error) {
		defer setLimit(t, 0, unix.RLIMIT_MEMLOCK, limit)()
		must(0, unix.Mlockall(unix.MCL_FUTURE))
		r, memfd, err := createRegion(maxArenaSize, 0, regionSeals)
		must(0, unix.Munlockall())
		closeAll(memfd)
		return r, err
	}
	r, err := create(1 << 20)
	require.NoError(t, err)
	r.unmap()
	_, err = create(64 << 10)
	requireLimit(t, err, lockedMemory.Name, "RLIMIT_MEMLOCK")
	named, _ := errors.AsType[*ibv.LimitError](err)
	assert.True(t, named.LockedMemory)
}

func TestLinkLocksLittleAfterMlockall(t *testing.T) {
	if os.Geteuid() != 0 {
		unavailable(t, "locking a whole process needs root")
	}
	if !alone(t, nil) {
		return
	}
	require.NoError(t, unix.Mlockall(unix.MCL_FUTURE))
	e := resolve(t, newProvider(), listen(t, anyLoopback, ibv.ListenOptions{}).Addr())
	resident, locked := sharedUsage()
	assert.Less(t, max(resident, locked), uint64(1<<10))

	// What the program receives is locked, as it asked, and still comes back.
	pd := must(e.Device().AllocPD())
	defer pd.Close()
	mr := must(pd.AllocMR(8<<20, ibv.AccessLocalWrite))
	assert.Zero(t, allocated(mr.Bytes()))
	mr.Bytes()[0] = 1
	_, locked = sharedUsage()
	assert.InDelta(t, 8<<10, locked, 1<<10)
	mr.(ibv.SparseMR).Discard(0, 4<<20)
	assert.Zero(t, allocated(mr.Bytes()))
	_, locked = sharedUsage()
	assert.InDelta(t, 8<<10, locked, 1<<10)
	require.NoError(t, mr.Close())
	resident, locked = sharedUsage()
	assert.Less(t, max(resident, locked), uint64(1<<10))
}

func TestMlockallFillsInLittleOfAnOlderLink(t *testing.T) {
	if race.Enabled {
		t.Skip("mlockall would fill in the race detector's memory")
	}
	if os.Geteuid() != 0 {
		unavailable(t, "locking a whole process needs root")
	}
	if !alone(t, nil) {
		return
	}
	resolve(t, newProvider(), listen(t, anyLoopback, ibv.ListenOptions{}).Addr())
	require.NoError(t, unix.Mlockall(unix.MCL_CURRENT|unix.MCL_FUTURE))
	resident, _ := sharedUsage()
	assert.Less(t, resident, uint64(4<<10))
}
