//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxNodes is the most that Linux can be built for.
const maxNodes = 1024

// A nodeMask is a set of NUMA nodes. The kernel ignores the last bit that it is given.
type nodeMask [maxNodes/64 + 1]uint64

// The files that say whether placement is worthwhile and safe. They are variables for the tests.
var onlineNodesFile, threadStatusFile = "/sys/devices/system/node/online", "/proc/thread-self/status"

var filtered = regexp.MustCompile(`(?m)^Seccomp:\s*[12]`)

// nearNode returns the node of the device at a path in sysfs. It returns nil where
// there is no choice, where the process has a policy of its own, and under a seccomp
// filter, which may answer these calls by killing.
func nearNode(devicePath string) *nodeMask {
	text, _ := os.ReadFile(devicePath + "/device/numa_node")
	node, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil || node < 0 || node >= maxNodes {
		return nil
	}
	if online, _ := os.ReadFile(onlineNodesFile); !strings.ContainsAny(string(online), ",-") {
		return nil
	}
	if status, err := os.ReadFile(threadStatusFile); err != nil || filtered.Match(status) {
		return nil
	}
	var policy int32
	if _, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&policy)), 0, 0, 0, 0, 0); errno != 0 || policy != unix.MPOL_DEFAULT {
		return nil
	}
	var mask nodeMask
	mask[node/64] = 1 << (node % 64)
	return &mask
}

// prefer has untouched memory come from the node while that has room. A refusal
// leaves it to come from anywhere.
func (mask *nodeMask) prefer(memory []byte) {
	if mask != nil {
		_, _, _ = unix.Syscall6(unix.SYS_MBIND, addrOf(&memory[0]), uintptr(len(memory)),
			unix.MPOL_PREFERRED, uintptr(unsafe.Pointer(mask)), maxNodes+1, 0)
	}
}
