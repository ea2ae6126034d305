package guarded_test

import (
	"os"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/guarded"
)

func TestCopy(t *testing.T) {
	forbidden, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(forbidden)) }()

	sound := make([]byte, 3)
	_, ok := guarded.Copy(sound, forbidden)
	assert.False(t, ok, "from memory that faults")
	_, ok = guarded.Copy(forbidden, sound)
	assert.False(t, ok, "to memory that faults")
	n, ok := guarded.Copy(sound, []byte("abcd"))
	assert.True(t, ok)
	assert.Equal(t, "abc", string(sound[:n]))
	assert.False(t, debug.SetPanicOnFault(false), "the caller's own faults stay fatal")
}
