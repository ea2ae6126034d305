package cpushare

import (
	"cmp"
	"errors"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// cores asks the kernel, since runtime.NumCPU keeps the count from the start.
func cores() int {
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(os.Getpid(), &allowed)
	return cmp.Or(allowed.Count(), runtime.NumCPU())
}

func quota() (limit float64, known bool) { return quotaIn(os.DirFS("/")) }

// quotaIn returns the lowest limit of the process's cgroup and those above it, or
// infinity. A container may see only the last few of them, under other names, so
// a folder that is missing is passed over. The limit is not known to a process that
// is short of descriptors, or has shut itself off from /proc.
func quotaIn(root fs.FS) (lowest float64, known bool) {
	starved := false
	read := func(name ...string) string {
		text, err := fs.ReadFile(root, path.Join(name...))
		starved = starved || errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
		return string(text)
	}
	lowest, groups := math.Inf(1), read("proc/self/cgroup")
	for line := range strings.Lines(groups) {
		_, line, _ = strings.Cut(strings.TrimSuffix(line, "\n"), ":")
		controllers, group, _ := strings.Cut(line, ":")
		for group = path.Clean("/" + group); ; group = path.Dir(group) {
			if controllers == "" {
				lowest = min(lowest, ratio(read("sys/fs/cgroup", group, "cpu.max")))
			} else if slices.Contains(strings.Split(controllers, ","), "cpu") {
				folder := path.Join("sys/fs/cgroup/cpu", group)
				lowest = min(lowest, ratio(read(folder, "cpu.cfs_quota_us")+" "+read(folder, "cpu.cfs_period_us")))
			}
			if group == "/" {
				break
			}
		}
	}
	return lowest, groups != "" && !starved
}

// ratio parses "QUOTA PERIOD". Anything else, such as a quota of max or -1, is no limit.
func ratio(text string) float64 {
	if fields := strings.Fields(text); len(fields) == 2 {
		quota, _ := strconv.ParseUint(fields[0], 10, 64)
		period, _ := strconv.ParseUint(fields[1], 10, 64)
		if quota > 0 && period > 0 {
			return float64(quota) / float64(period)
		}
	}
	return math.Inf(1)
}
