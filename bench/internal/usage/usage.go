// Package usage reads what this process consumes.
package usage

import (
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/census"
)

// Spent is what a process has used up since it started.
type Spent struct {
	CPU         time.Duration // user and system, all threads
	Allocations int64
}

// ReadSpent stops the world briefly, so it belongs outside timed code.
func ReadSpent() (Spent, error) {
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	cpu, err := cpuTime()
	return Spent{CPU: cpu, Allocations: int64(memory.Mallocs)}, err
}

// IdleCPU sleeps, and returns the nanoseconds of CPU that the process used for
// each second of it.
func IdleCPU(d time.Duration) (float64, error) {
	start := time.Now()
	before, err := cpuTime()
	if err != nil {
		return 0, err
	}
	time.Sleep(d)
	after, err := cpuTime()
	return float64(after-before) / time.Since(start).Seconds(), err
}

// Held is what a process holds at one moment.
type Held struct {
	Resident, Pinned                 int64 // bytes
	Threads, Goroutines, Descriptors int64
	// SharedMappings leaves out private ones, which the Go runtime never returns.
	SharedMappings int64
	VerbsObjects   int64
}

// ReadHeld first returns the heap's garbage to the kernel.
func ReadHeld() (Held, error) {
	runtime.GC() // a sync.Pool empties over two collections
	debug.FreeOSMemory()
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return Held{}, err
	}
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return Held{}, err
	}
	descriptors, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return Held{}, err
	}
	held := parseStatus(string(status))
	held.Goroutines = int64(runtime.NumGoroutine())
	held.Descriptors = int64(len(descriptors))
	held.SharedMappings = countShared(string(maps))
	for _, n := range census.Open() {
		held.VerbsObjects += n
	}
	return held, nil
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

// ReadRNR returns the host's receiver-not-ready counters by name, each summed
// over all ports. It is empty on a host whose drivers keep none.
func ReadRNR() map[string]int64 { return readRNR("/sys/class/infiniband") }

func readRNR(root string) map[string]int64 {
	counters := map[string]int64{}
	paths, _ := filepath.Glob(filepath.Join(root, "*/ports/*/hw_counters/*"))
	for _, path := range paths {
		name := filepath.Base(path)
		// mlx5 counts a send that found no receive as out_of_buffer.
		if !strings.Contains(name, "rnr") && name != "out_of_buffer" {
			continue
		}
		text, _ := os.ReadFile(path)
		if n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
			counters[name] += n
		}
	}
	return counters
}
