package shm

import (
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/internal/limit"
)

// What else either end can run out of, besides descriptors.
var (
	addressSpace = limit.Limit{Name: "address space", Remedy: "raise RLIMIT_AS (ulimit -v)"}
	mappings     = limit.Limit{Name: "memory mappings", Remedy: "raise vm.max_map_count"}
	fileSize     = limit.Limit{Name: "file size", Remedy: fmt.Sprintf("raise RLIMIT_FSIZE (ulimit -f) to %d MiB", (arenaOffset+maxArenaSize)>>20)}
	lockedMemory = limit.Limit{Name: "locked memory", Remedy: "raise RLIMIT_MEMLOCK (ulimit -l)", LockedMemory: true}
	commitLimit  = limit.Limit{Name: "memory that the host will commit", Remedy: "free memory, or raise vm.overcommit_ratio"}
	epollWatches = limit.Limit{Name: "epoll watches", Remedy: "raise fs.epoll.max_user_watches"}

	links       = limit.Limit{Name: fmt.Sprintf("shm links (%d)", maxLinks), Remedy: "spread the peer processes over more processes"}
	connections = limit.Limit{Name: fmt.Sprintf("connections on one shm link (%d)", maxEndpoints), Remedy: "close connections, or spread them over more processes"}
	sourcePorts = limit.Limit{Name: "source ports between these addresses", Remedy: "close connections, or use another source address or listener"}
)

func receiveMemory(size int) limit.Limit {
	return limit.Limit{Name: fmt.Sprintf("receive memory on one shm link (%d KiB)", size>>10), Remedy: "close memory regions"}
}

// The shares that bind an optional link.
var (
	descriptorShare = shareOf(limit.Descriptors)
	addressShare    = shareOf(addressSpace)
	mappingShare    = shareOf(mappings)
	memoryShare     = shareOf(limit.Limit{Name: "memory", Remedy: "raise the cgroup's memory limit"})
)

func shareOf(whole limit.Limit) limit.Limit {
	return limit.Limit{Name: whole.Name + " that rnet may use", Remedy: whole.Remedy + ", of which it takes at most an eighth"}
}

func checkFileSize(size int64) error {
	var allowed unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_FSIZE, &allowed) == nil && allowed.Cur < uint64(size) {
		return fileSize.Reached(unix.EFBIG)
	}
	return nil
}

const atListener = " at the shm listener"

// listenerShortOf is the dialer's error for a limit that the listener has met.
func listenerShortOf(what limit.Limit) error {
	what.Name += atListener
	return what.Reached(unix.ECONNREFUSED)
}

// mappingError names the limit behind a call that failed to map size more bytes.
func mappingError(call string, size int, err error) error {
	switch {
	case errors.Is(err, unix.EAGAIN):
		return lockedMemory.Reached(os.NewSyscallError(call, err))
	case !errors.Is(err, unix.ENOMEM):
		return systemError(call, err)
	case outOfAddressSpace(size):
		return addressSpace.Reached(os.NewSyscallError(call, err))
	}
	return mappings.Reached(os.NewSyscallError(call, err))
}

// outOfAddressSpace tells apart two limits that the kernel reports alike.
func outOfAddressSpace(more int) bool {
	var allowed unix.Rlimit
	if more == 0 || unix.Getrlimit(unix.RLIMIT_AS, &allowed) != nil {
		return false
	}
	if allowed.Cur == unix.RLIM_INFINITY {
		return math.MaxInt == math.MaxInt32
	}
	usage, _ := readProc("self/statm")
	pages := numbers(usage)
	return len(pages) == 0 || pages[0]*uint64(os.Getpagesize())+uint64(more) > allowed.Cur
}
