package locate

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

// A Process is a process id in /proc. Zero is none, of which nothing is known.
// Most of what it tells takes the same user, or root.
type Process int

func (p Process) path(name string) string { return fmt.Sprintf("/proc/%d/%s", p, name) }

// Name returns the name of its command.
func (p Process) Name() string { return strings.TrimSuffix(readFile(p.path("comm")), "\n") }

// Getenv returns a variable as it was when the process started.
func (p Process) Getenv(name string) string {
	for entry := range strings.SplitSeq(readFile(p.path("environ")), "\x00") {
		if value, found := strings.CutPrefix(entry, name+"="); found {
			return value
		}
	}
	return ""
}

// Stat describes an absolute path of the process's own file system.
func (p Process) Stat(path string) (os.FileInfo, error) { return os.Stat(p.path("root" + path)) }

// Sees returns the id by which the process knows one of our users, if its user
// namespace maps that one.
func (p Process) Sees(uid int) (seen int, mapped bool) {
	theirs := readFile(p.path("uid_map"))
	if theirs == "" || theirs == readFile("/proc/self/uid_map") {
		return uid, true
	}
	for line := range strings.Lines(theirs) {
		var inside, outside, count int64
		if _, err := fmt.Sscan(line, &inside, &outside, &count); err == nil && outside <= int64(uid) && int64(uid) < outside+count {
			return int(inside + int64(uid) - outside), true
		}
	}
	return 0, false
}

func (p Process) holds(s socket) bool {
	descriptors, _ := os.ReadDir(p.path("fd"))
	name := s.linkName()
	return slices.ContainsFunc(descriptors, func(fd os.DirEntry) bool {
		target, _ := os.Readlink(p.path("fd/" + fd.Name()))
		return target == name
	})
}

// flag returns the argument that follows a flag on its command line.
func (p Process) flag(name string) string {
	args := strings.Split(readFile(p.path("cmdline")), "\x00")
	if i := slices.Index(args, name); i >= 0 && i+1 < len(args) {
		return args[i+1]
	}
	return ""
}

// IsUnmapped reports whether uid is what this process's user namespace shows for
// all the users that it does not map, and there are some.
func IsUnmapped(uid int) bool {
	mapping := strings.Fields(readFile("/proc/self/uid_map"))
	return strings.TrimSpace(readFile("/proc/sys/kernel/overflowuid")) == strconv.Itoa(uid) &&
		len(mapping) > 0 && !slices.Equal(mapping, []string{"0", "0", "4294967295"})
}
