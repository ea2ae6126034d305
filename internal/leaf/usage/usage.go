// Package usage reads what this process consumes.
package usage

import (
	"bytes"
	"cmp"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"time"
)

// Spent is what a process has used up since it started.
type Spent struct {
	CPU         time.Duration
	Allocations int64
}

// ReadSpent stops the world briefly, so it belongs outside timed code.
func ReadSpent() Spent {
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return Spent{CPU: CPU(), Allocations: int64(memory.Mallocs)}
}

// IdleCPU sleeps, and returns the nanoseconds of CPU that the process used for
// each second of it.
func IdleCPU(d time.Duration) float64 {
	start, before := time.Now(), CPU()
	time.Sleep(d)
	return float64(CPU()-before) / time.Since(start).Seconds()
}

// Held is what a process holds at one moment.
type Held struct {
	Heap, Resident, Pinned           int64 // bytes
	Threads, Goroutines, Descriptors int64
	// SharedMappings leaves out private ones, which the Go runtime never returns.
	Mappings, SharedMappings int64
}

// ReadHeld first returns the heap's garbage to the kernel. It needs Linux.
func ReadHeld() (Held, error) {
	runtime.GC() // a sync.Pool empties over two collections
	debug.FreeOSMemory()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	status, errStatus := os.ReadFile("/proc/self/status")
	maps, errMaps := os.ReadFile("/proc/self/maps")
	descriptors, errDescriptors := os.ReadDir("/proc/self/fd")

	held := parseStatus(string(status))
	held.Heap = int64(memory.HeapAlloc)
	held.Goroutines = int64(runtime.NumGoroutine())
	held.Descriptors = int64(len(descriptors))
	held.Mappings = int64(bytes.Count(maps, []byte{'\n'}))
	held.SharedMappings = countShared(string(maps))
	return held, cmp.Or(errStatus, errMaps, errDescriptors)
}

func parseStatus(status string) (held Held) {
	for line := range strings.Lines(status) {
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		n, _ := strconv.ParseInt(fields[1], 10, 64)
		switch fields[0] {
		case "VmRSS:":
			held.Resident = n << 10
		case "VmPin:":
			held.Pinned = n << 10
		case "Threads:":
			held.Threads = n
		}
	}
	return held
}

func countShared(maps string) (n int64) {
	for line := range strings.Lines(maps) {
		if fields := strings.Fields(line); len(fields) > 1 && strings.HasSuffix(fields[1], "s") {
			n++
		}
	}
	return n
}
