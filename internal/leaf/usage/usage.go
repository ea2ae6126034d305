// Package usage reads what this process consumes.
package usage

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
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

func parseStatus(status string) Held {
	number := func(key string) (n int64) {
		_, value, _ := strings.Cut(status, "\n"+key+":")
		_, _ = fmt.Sscan(value, &n) // a key that this kernel lacks counts as zero
		return n
	}
	return Held{Resident: number("VmRSS") << 10, Pinned: number("VmPin") << 10, Threads: number("Threads")}
}

// sharedMapping matches the permissions in a line of /proc/self/maps.
var sharedMapping = regexp.MustCompile(`(?m)^\S+ \S+s `)

func countShared(maps string) int64 { return int64(len(sharedMapping.FindAllStringIndex(maps, -1))) }
