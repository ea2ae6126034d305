package cpushare

import (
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
		assert.Equal(t, []float64{c.want}, []float64{quotaIn(root)}, name)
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
