package confine

import (
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

func TestCPUCgroup(t *testing.T) {
	for membership, want := range map[string]struct {
		dir     string
		unified bool
	}{
		"0::/user.slice/a:b\n":                        {"/sys/fs/cgroup/user.slice/a:b", true},
		"3:cpuset:/a\n2:cpu,cpuacct:/b\n0::/c\n":      {"/sys/fs/cgroup/cpu/b", false},
		"0::/c\n2:cpuacct:/a\n1:cpu:/\n9:name=cpu:/x": {"/sys/fs/cgroup/cpu", false},
	} {
		dir, unified := cpuCgroup(membership)
		assert.Equal(t, want.dir, dir)
		assert.Equal(t, want.unified, unified)
	}
}

func TestAnOrdinaryDirectoryTakesNoQuota(t *testing.T) {
	dir := t.TempDir()
	assert.Error(t, set(dir, "cpu.max", "max"))
	assert.NoFileExists(t, filepath.Join(dir, "cpu.max"))
}

func TestTooFewCores(t *testing.T) {
	_, err := Cores(runtime.NumCPU() + 1)
	assert.ErrorIs(t, err, ErrUnavailable)
}
