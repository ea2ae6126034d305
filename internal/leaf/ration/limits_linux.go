package ration

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	defaultMappings = 65530
	addressSpace32  = 3 << 30
)

func descriptorLimit() int64 { return softLimit(unix.RLIMIT_NOFILE) }

func addressLimit() int64 {
	if math.MaxInt == math.MaxInt32 {
		return min(softLimit(unix.RLIMIT_AS), addressSpace32)
	}
	return softLimit(unix.RLIMIT_AS)
}

func softLimit(resource int) int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(resource, &limit) != nil {
		return unlimited
	}
	return int64(min(limit.Cur, unlimited))
}

func readMappingLimit() (limit int64, known bool) {
	root := files{root: os.DirFS("/")}
	return root.number(defaultMappings, "proc/sys/vm/max_map_count"), !root.starved
}

func readMemoryLimit() (limit int64, known bool) {
	root := files{root: os.DirFS("/")}
	limit = root.cgroupMemory()
	var host unix.Sysinfo_t
	if unix.Sysinfo(&host) == nil {
		limit = min(limit, int64(host.Totalram)*int64(host.Unit))
	}
	return min(limit, root.commitLimit()), !root.starved
}

// mapped returns the address space that the process uses, or zero if it cannot tell.
func mapped() int64 {
	root := files{root: os.DirFS("/")}
	return leadingNumber(root.text("proc/self/statm")) * int64(os.Getpagesize())
}

func leadingNumber(text string) int64 {
	digits, _, _ := strings.Cut(strings.TrimSpace(text), " ")
	n, _ := strconv.ParseInt(digits, 10, 64)
	return n
}

// files reads small files, and tells a want of descriptors from a missing file.
type files struct {
	root    fs.FS
	starved bool
}

func (f *files) text(name ...string) string {
	text, err := fs.ReadFile(f.root, path.Join(name...))
	f.starved = f.starved || errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
	return strings.TrimSpace(string(text))
}

func (f *files) number(otherwise int64, name ...string) int64 {
	if n, err := strconv.ParseInt(f.text(name...), 10, 64); err == nil && n > 0 {
		return n
	}
	return otherwise
}

// cgroupMemory returns the lowest limit of the process's cgroup and those above
// it. A container may see only the last few of them, under other names.
func (f *files) cgroupMemory() int64 {
	lowest := int64(unlimited)
	for line := range strings.Lines(f.text("proc/self/cgroup")) {
		_, line, _ = strings.Cut(strings.TrimSuffix(line, "\n"), ":")
		controllers, group, _ := strings.Cut(line, ":")
		for group = path.Clean("/" + group); ; group = path.Dir(group) {
			if controllers == "" {
				lowest = min(lowest, f.number(unlimited, "sys/fs/cgroup", group, "memory.max"), f.number(unlimited, "sys/fs/cgroup", group, "memory.high"))
			} else if slices.Contains(strings.Split(controllers, ","), "memory") {
				lowest = min(lowest, f.number(unlimited, "sys/fs/cgroup/memory", group, "memory.limit_in_bytes"))
			}
			if group == "/" {
				break
			}
		}
	}
	return lowest
}

// commitLimit binds only under strict overcommit.
func (f *files) commitLimit() int64 {
	if f.text("proc/sys/vm/overcommit_memory") == "2" {
		if _, kibibytes, found := strings.Cut(f.text("proc/meminfo"), "CommitLimit:"); found {
			return leadingNumber(kibibytes) << 10
		}
	}
	return unlimited
}
