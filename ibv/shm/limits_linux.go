package shm

import (
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

// A limit is something that either end can run out of.
type limit struct{ name, remedy string }

var (
	descriptors  = limit{"file descriptors", "raise RLIMIT_NOFILE (ulimit -n)"}
	hostFiles    = limit{"open files on the host", "raise fs.file-max"}
	addressSpace = limit{"address space", fmt.Sprintf("raise RLIMIT_AS (ulimit -v) by %d MiB for each shm peer", 2*regionSize>>20)}
	mappings     = limit{"memory mappings", "raise vm.max_map_count"}
	fileSize     = limit{"file size", fmt.Sprintf("raise RLIMIT_FSIZE (ulimit -f) to %d MiB", regionSize>>20)}
	lockedMemory = limit{"locked memory", "raise RLIMIT_MEMLOCK (ulimit -l)"}
	commitLimit  = limit{"memory that the host will commit", "free memory, or raise vm.overcommit_ratio"}
	epollWatches = limit{"epoll watches", "raise fs.epoll.max_user_watches"}

	links         = limit{fmt.Sprintf("shm links (%d)", maxLinks), "spread the peer processes over more processes"}
	connections   = limit{fmt.Sprintf("connections on one shm link (%d)", maxEndpoints), "close connections, or use another listener"}
	sourcePorts   = limit{"source ports between these addresses", "close connections, or use another source address or listener"}
	receiveMemory = limit{fmt.Sprintf("receive memory on one shm link (%d MiB)", arenaSize>>20), "close memory regions"}
)

func shortOf(what limit, err error) error {
	return &ibv.LimitError{Limit: what.name, Remedy: what.remedy, Err: err}
}

// listenerShortOf is the dialer's error for a limit that the listener has met.
func listenerShortOf(what limit) error {
	return &ibv.LimitError{Limit: what.name + " at the shm listener", Remedy: what.remedy, Err: unix.ECONNREFUSED}
}

// mappingError names the limit behind a call that failed to map size more bytes.
func mappingError(call string, size int, err error) error {
	switch {
	case errors.Is(err, unix.EAGAIN):
		return shortOf(lockedMemory, os.NewSyscallError(call, err))
	case !errors.Is(err, unix.ENOMEM):
		return systemError(call, err)
	case outOfAddressSpace(size):
		return shortOf(addressSpace, os.NewSyscallError(call, err))
	}
	return shortOf(mappings, os.NewSyscallError(call, err))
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
