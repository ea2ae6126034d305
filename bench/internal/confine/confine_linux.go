package confine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Cores returns the first n cores on which this process may run.
func Cores(n int) (cores []int, err error) {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(0, &set); err != nil {
		return nil, unavailable(err)
	}
	if set.Count() < n {
		return nil, unavailable(fmt.Errorf("needs %d cores, and has %d", n, set.Count()))
	}
	for core := 0; len(cores) < n; core++ {
		if set.IsSet(core) {
			cores = append(cores, core)
		}
	}
	return cores, nil
}

func setOf(cores []int) *unix.CPUSet {
	set := new(unix.CPUSet)
	for _, core := range cores {
		set.Set(core)
	}
	return set
}

// Restart runs this program again in this process, so that the Go runtime meets
// the limit as it starts. It returns only if it fails.
func (l Limit) Restart() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	runtime.LockOSThread() // the new program inherits this thread's cores
	if len(l.Cores) > 0 {
		if err := unix.SchedSetaffinity(0, setOf(l.Cores)); err != nil {
			return err
		}
	}
	if l.Cgroup != "" {
		if err := set(l.Cgroup, "cgroup.procs", strconv.Itoa(os.Getpid())); err != nil {
			return err
		}
	}
	if n := uint64(l.Descriptors); n > 0 {
		if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: n, Max: n}); err != nil {
			return fmt.Errorf("ulimit -n %d: %w", n, err)
		}
	}
	return unix.Exec(self, os.Args, os.Environ())
}

// Move confines every thread of a running process, as taskset -a -p does.
func Move(pid int, cores []int) error {
	// A thread that has yet to be moved may start another.
	moved := map[int]bool{}
	for before := -1; before != len(moved); {
		before = len(moved)
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		if err != nil {
			return err
		}
		for _, thread := range threads {
			id, err := strconv.Atoi(thread.Name())
			if err == nil {
				err = unix.SchedSetaffinity(id, setOf(cores))
			}
			if err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
			moved[id] = true
		}
	}
	return nil
}

// NewQuota makes a cgroup with a CPU quota of one core, and returns its
// directory, for [RemoveQuota]. It lies within this process's own cgroup,
// whose limits therefore still hold.
func NewQuota() (dir string, err error) {
	const period = "100000" // µs, as container runtimes set it
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return "", unavailable(err)
	}
	parent, unified := cpuCgroup(string(membership))
	if dir, err = os.MkdirTemp(parent, "rnet-bench-"); err != nil {
		return "", unavailable(err)
	}
	if unified {
		err = set(dir, "cpu.max", period+" "+period)
	} else {
		err = errors.Join(set(dir, "cpu.cfs_period_us", period), set(dir, "cpu.cfs_quota_us", period))
	}
	if err != nil {
		return "", errors.Join(unavailable(fmt.Errorf("no CPU quota in %s: %w", parent, err)), os.Remove(dir))
	}
	return dir, nil
}

// RemoveQuota waits up to 5 s for the cgroup's processes to end. A server ends
// only some time after its client was killed.
func RemoveQuota(dir string) error {
	for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		if err := os.Remove(dir); !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return err
		}
	}
}

// cpuCgroup finds the directory that controls CPU time, from /proc/PID/cgroup.
func cpuCgroup(membership string) (dir string, unified bool) {
	const root = "/sys/fs/cgroup"
	dir = root
	for line := range strings.Lines(membership) {
		switch fields := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(fields) < 3:
		case slices.Contains(strings.Split(fields[1], ","), "cpu"):
			return filepath.Join(root, "cpu", fields[2]), false
		case fields[1] == "":
			dir = filepath.Join(root, fields[2])
		}
	}
	return dir, true
}

// set never creates the file, so it fails in a directory that is no cgroup.
func set(cgroup, name, value string) error {
	file, err := os.OpenFile(filepath.Join(cgroup, name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}
