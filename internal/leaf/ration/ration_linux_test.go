package ration

import (
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOnlyAChargePassesTheShare(t *testing.T) {
	r := New(func() int64 { return 10 })
	assert.True(t, r.Take(10))
	assert.False(t, r.Take(1))
	assert.False(t, r.Over())
	r.Charge(1)
	assert.True(t, r.Over())
	r.Give(2)
	assert.True(t, r.Take(1))
	assert.EqualValues(t, 10, r.Used())
}

func TestAShareFollowsSetrlimit(t *testing.T) {
	var before unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &before))
	defer func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &before)) }()
	for _, limit := range []uint64{256, 512} {
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: before.Max}))
		assert.EqualValues(t, limit/8, Descriptors.Share())
	}
}

func TestTheLowestCgroupLimitsMemory(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  int64
	}{
		"no /proc":    {nil, unlimited},
		"no limit":    {map[string]string{"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/memory.max": "max\n"}, unlimited},
		"a parent's":  {map[string]string{"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "900\n", "sys/fs/cgroup/a/memory.max": "500\n"}, 500},
		"memory.high": {map[string]string{"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "900\n", "sys/fs/cgroup/memory.high": "700\n"}, 700},
		"version 1":   {map[string]string{"proc/self/cgroup": "4:cpu:/x\n3:memory:/hidden\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "300\n"}, 300},
	} {
		root := fstest.MapFS{}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		assert.Equal(t, c.want, (&files{root: root}).cgroupMemory(), name)
	}
}

func TestTheLastReadingStandsWhileNoneCanBeTaken(t *testing.T) {
	limit, known := int64(1), false
	r := reading{read: func() (int64, bool) { return limit, known }}
	assert.EqualValues(t, 1, r.get(), "a guess is better than nothing")
	limit, known = 2, true
	assert.EqualValues(t, 2, r.get())
	limit, known = 3, false
	r.due.Store(0)
	assert.EqualValues(t, 2, r.get())
}

func TestOnlyAChargePastTheShareAlerts(t *testing.T) {
	r, alerts := New(func() int64 { return 1 }), 0
	stop := Watch(func() { alerts++ })
	r.Charge(1)
	assert.Zero(t, alerts)
	r.Charge(1)
	stop()
	r.Charge(1)
	assert.Equal(t, 1, alerts)
}

func TestAHighDescriptorFirstStopsTheTakingAndThenCallsForSomeBack(t *testing.T) {
	var before unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &before))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 256, Max: before.Max}))
	defer func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &before)) }()
	defer Descriptors.spared.Store(0)

	assert.Zero(t, NoteDescriptor(191))
	assert.Zero(t, Descriptors.spared.Load())
	assert.Zero(t, NoteDescriptor(192))
	assert.NotZero(t, Descriptors.spared.Load())
	assert.Zero(t, NoteDescriptor(223))
	assert.EqualValues(t, 3, NoteDescriptor(226))
}

func TestNothingIsTakenWhileARationIsSpared(t *testing.T) {
	r := New(func() int64 { return 10 })
	r.Spare(time.Hour)
	assert.False(t, r.Take(1))
	r.Spare(0)
	assert.True(t, r.Take(1))
}

func TestTheCommitLimitBindsOnlyUnderStrictOvercommit(t *testing.T) {
	for mode, want := range map[string]int64{"0": unlimited, "2": 300 << 10} {
		root := files{root: fstest.MapFS{
			"proc/sys/vm/overcommit_memory": {Data: []byte(mode + "\n")},
			"proc/meminfo":                  {Data: []byte("MemTotal: 900 kB\nCommitLimit:     300 kB\nCommitted_AS: 5 kB\n")},
		}}
		assert.Equal(t, want, root.commitLimit())
	}
}
