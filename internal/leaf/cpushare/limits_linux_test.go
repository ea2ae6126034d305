package cpushare

import (
	"io/fs"
	"math"
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestQuotaIsTheLowestOfTheCgroups(t *testing.T) {
	const own, v2, v1 = "proc/self/cgroup", "sys/fs/cgroup/", "sys/fs/cgroup/cpu/"
	for name, c := range map[string]struct {
		files map[string]string
		want  float64
	}{
		"no cgroups": {nil, math.Inf(1)},
		"no limit":   {map[string]string{own: "0::/a\n", v2 + "a/cpu.max": "max 100000\n"}, math.Inf(1)},
		"nonsense":   {map[string]string{own: "?\n0::../..\n", v2 + "cpu.max": "5 0\n"}, math.Inf(1)},
		"a parent's": {map[string]string{own: "0::/a/b:c\n", v2 + "a/cpu.max": "50000 100000\n", v2 + "a/b:c/cpu.max": "200000 100000\n"}, 0.5},
		"version 1": {map[string]string{
			own: "3:cpuset:/b\n2:cpu,cpuacct:/a\n", v1 + "cpu.cfs_quota_us": "-1\n", v1 + "cpu.cfs_period_us": "100000\n",
			v1 + "a/cpu.cfs_quota_us": "150000\n", v1 + "a/cpu.cfs_period_us": "100000\n",
			v1 + "b/cpu.cfs_quota_us": "1000\n", v1 + "b/cpu.cfs_period_us": "100000\n",
		}, 1.5},
		"a container's, mounted as the root": {map[string]string{
			own: "2:cpu:/docker/1f\n", v1 + "cpu.cfs_quota_us": "100000\n", v1 + "cpu.cfs_period_us": "100000\n",
		}, 1},
	} {
		root := fstest.MapFS{}
		for file, text := range c.files {
			root[file] = &fstest.MapFile{Data: []byte(text)}
		}
		got, _ := quotaIn(root)
		assert.Equal(t, []float64{c.want}, []float64{got}, name)
	}
}

// A failingFS cannot open one file.
type failingFS struct {
	fs.FS
	name string
	err  error
}

func (f *failingFS) Open(name string) (fs.File, error) {
	if name == f.name {
		return nil, &fs.PathError{Op: "open", Path: name, Err: f.err}
	}
	return f.FS.Open(name)
}

func TestQuotaIsKeptWhileItCannotBeRead(t *testing.T) {
	const own, limit = "proc/self/cgroup", "sys/fs/cgroup/cpu.max"
	files := fstest.MapFS{own: {Data: []byte("0::/\n")}, limit: {Data: []byte("50000 100000\n")}}
	for _, c := range []struct {
		name string
		err  error
		want float64
	}{{own, unix.EMFILE, 0.5}, {own, unix.ENOENT, 0.5}, {limit, unix.EMFILE, 0.5}, {limit, unix.ENFILE, 0.5}, {limit, unix.ENOENT, 0}} {
		root := &failingFS{FS: files, err: c.err}
		m := meter{quota: func() (float64, bool) { return quotaIn(root) }}
		require.InDelta(t, 0.5, m.measure().Quota, 0)
		root.name = c.name
		assert.InDelta(t, c.want, m.measure().Quota, 0, "%+v", c)
	}
}

func TestCoresFollowTaskset(t *testing.T) {
	var all, one unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(os.Getpid(), &all))
	assert.Equal(t, all.Count(), cores())
	for core := 0; one.Count() == 0; core++ {
		if all.IsSet(core) {
			one.Set(core)
		}
	}
	require.NoError(t, unix.SchedSetaffinity(os.Getpid(), &one))
	assert.Equal(t, 1, cores())
	require.NoError(t, unix.SchedSetaffinity(os.Getpid(), &all))
}
