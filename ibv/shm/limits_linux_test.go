package shm

import (
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

func requireLimit(t *testing.T, err error, name, remedy string) {
	t.Helper()
	var shortage *ibv.LimitError
	require.ErrorAs(t, err, &shortage)
	require.Equal(t, name, shortage.Limit)
	require.Contains(t, shortage.Remedy, remedy)
}

func setLimit(t *testing.T, pid, resource int, limit uint64) (restore func()) {
	var old unix.Rlimit
	require.NoError(t, unix.Prlimit(pid, resource, nil, &old))
	require.NoError(t, unix.Prlimit(pid, resource, &unix.Rlimit{Cur: limit, Max: max(old.Max, limit)}, nil))
	return func() { require.NoError(t, unix.Prlimit(pid, resource, &old, nil)) }
}

func TestEitherEndNamesTheLimitThatItMet(t *testing.T) {
	if !alone(t, nil, "MALLOC_ARENA_MAX=1") { // a new thread then maps little
		return
	}
	// spare is room for the runtime, and not for a region.
	const spare = 200 << 20
	mapped := func(pid int) uint64 {
		return numbers(must(readProc(fmt.Sprint(pid, "/statm"))))[0] * uint64(os.Getpagesize())
	}
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, unix.SIGXFSZ, unix.SIGWINCH)
	for _, c := range []struct {
		resource int
		value    func(pid int) uint64
		limit    limit.Limit
		remedy   string
	}{
		{unix.RLIMIT_AS, func(pid int) uint64 { return mapped(pid) + spare }, addressSpace, "ulimit -v"},
		{unix.RLIMIT_AS, func(pid int) uint64 { return mapped(pid) + arenaOffset + maxArenaSize + spare }, addressSpace, "ulimit -v"},
		{unix.RLIMIT_FSIZE, func(int) uint64 { return arenaOffset + maxArenaSize - 1 }, fileSize, "ulimit -f"},
	} {
		for _, suffix := range []string{"", " at the shm listener"} {
			server, pid := startChild(t, anyLoopback, nil), os.Getpid()
			if suffix != "" {
				pid = server.Process.Pid
			}
			t.Run(c.limit.Name+suffix, func(t *testing.T) {
				restore := setLimit(t, pid, c.resource, c.value(pid))
				_, err := newOffice(t).dial(newProvider(), anySource, server.addr)
				restore()
				requireLimit(t, err, c.limit.Name+suffix, c.remedy)
				if suffix != "" {
					require.ErrorIs(t, err, syscall.ECONNREFUSED)
				}
				newRigOn(t, server).connectToChild()
			})
			eventually(t, func() bool { resident, _ := sharedUsage(); return resident == 0 })
		}
	}
	require.NoError(t, unix.Kill(os.Getpid(), unix.SIGWINCH))
	require.Equal(t, unix.SIGWINCH, <-signals, "no SIGXFSZ came before it")
}

func TestTooManyMappingsAreNotBlamedOnAddressSpace(t *testing.T) {
	most := int(numbers(must(readProc("sys/vm/max_map_count")))[0])
	if most > 1<<21 {
		t.Skip("vm.max_map_count is out of reach")
	}
	if !alone(t, nil) {
		return
	}
	// The runtime dies if it needs a mapping while there are none left.
	runtime.KeepAlive(make([]byte, 8<<20))
	runtime.GC()
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	page := os.Getpagesize()
	stripes := must(unix.Mmap(-1, 0, (most+2)*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON))
	for i := 0; unix.Mprotect(stripes[i*page:][:page], unix.PROT_READ) == nil; {
		i += 2
	}
	_, memfd, err := createRegion(maxArenaSize, 0, regionSeals)
	closeAll(memfd)
	require.NoError(t, unix.Munmap(stripes))
	requireLimit(t, err, mappings.Name, "vm.max_map_count")
}

func TestEvenTheOnlyLinkRestsAfterItWasShedForMemory(t *testing.T) {
	p := newProvider()
	require.True(t, p.memoryFits(0))
	ration.Memory.Spare(time.Hour)
	defer ration.Memory.Spare(0)
	require.False(t, p.memoryFits(0))
}

func TestEveryLimitOfAListenerReachesTheDialer(t *testing.T) {
	for _, what := range verdictLimits {
		dialing, accepted := socketPair()
		accepted.refuse(what.Reached(unix.ENOMEM), 0)
		accepted.close()
		l := newLink(newProvider(), dialing, place{})
		requireLimit(t, l.meetListener(), what.Name+" at the shm listener", what.Remedy)
		l.releaseResources()
	}
}

func TestLinkHoldsItsConnectionsAndNamesThatLimit(t *testing.T) {
	if race.Enabled {
		t.Skip("too slow under the race detector")
	}
	o, p, ln := newOffice(t), newProvider(), listen(t, anyLoopback, ibv.ListenOptions{})
	accepted, open := o.serve(ln), len(must(os.ReadDir("/proc/self/fd")))
	var last *conn
	for range maxEndpoints {
		last = must(o.dial(p, anySource, ln.Addr()))
	}
	require.LessOrEqual(t, len(must(os.ReadDir("/proc/self/fd"))), open+2*5, "only the link has descriptors")
	_, err := o.dial(p, anySource, ln.Addr())
	requireLimit(t, err, "connections on one shm link (64000)", "more processes")

	// The acceptor has not closed its end of this one.
	last.close()
	_, err = o.dial(p, anySource, ln.Addr())
	requireLimit(t, err, "connections on one shm link (64000) at the shm listener", "more processes")
	(<-accepted).close()
	must(o.dial(p, anySource, ln.Addr()))
}
