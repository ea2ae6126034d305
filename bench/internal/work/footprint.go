package work

import (
	"cmp"
	"fmt"
	"os"
	"strings"
)

type hostMemory struct{ total, available, shared int64 }

func readHostMemory() (hostMemory, error) {
	text, err := os.ReadFile("/proc/meminfo")
	info := string(text)
	return hostMemory{sumOf(info, "MemTotal:"), sumOf(info, "MemAvailable:"), sumOf(info, "Shmem:")}, err
}

// A footprint is what a server holds, and the shared memory of its whole host.
type footprint struct {
	Held
	proportional, addressSpace, hostShared int64
}

func footprintOf(server Peer) (footprint, error) {
	answer, errHeld := server.Ask(AskHeld) // first, since it collects the garbage
	smaps, errMaps := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", server.PID()))
	host, errHost := readHostMemory()
	text := string(smaps)
	return footprint{answer.Held, sumOf(withoutFiles(text), "Pss:"), sumOf(text, "Size:"), host.shared}, cmp.Or(errHeld, errMaps, errHost)
}

// withoutFiles drops the mappings of ordinary files from the text of smaps. A
// server's share of its program shrinks with each client that runs the same one.
func withoutFiles(smaps string) string {
	var kept strings.Builder
	ofFile := false
	for line := range strings.Lines(smaps) {
		if fields := strings.Fields(line); len(fields) > 0 && !strings.HasSuffix(fields[0], ":") {
			ofFile = len(fields) > 5 && strings.HasPrefix(fields[5], "/") && !strings.HasPrefix(fields[5], "/memfd:")
		}
		if !ofFile {
			kept.WriteString(line)
		}
	}
	return kept.String()
}

// sumOf returns the bytes in all lines of the form "KEY 123 kB".
func sumOf(text, key string) (total int64) {
	for line := range strings.Lines(text) {
		if value, found := strings.CutPrefix(line, key); found {
			var kib int64
			_, _ = fmt.Sscan(value, &kib) // the kernel writes a number
			total += kib << 10
		}
	}
	return total
}
