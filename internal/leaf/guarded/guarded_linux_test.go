package guarded_test

import (
	"bytes"
	"math/rand/v2"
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

func TestLongCopy(t *testing.T) {
	const size = 64 << 10
	forbidden, err := unix.Mmap(-1, 0, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(forbidden)) }()
	sound, err := unix.Mmap(-1, 0, 4*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(sound)) }()

	_, ok := guarded.Copy(sound, forbidden)
	assert.False(t, ok, "from memory that faults")
	_, ok = guarded.Copy(forbidden, sound)
	assert.False(t, ok, "to memory that faults")

	random := rand.NewChaCha8([32]byte{})
	for _, to := range []int{0, 1, size - 1000, size + 1000, 2 * size, 2*size + 1, 2*size + 1001} {
		_, _ = random.Read(sound)
		want := bytes.Clone(sound)
		copy(want[to:], want[size:][:size-3])
		n, ok := guarded.Copy(sound[to:], sound[size:][:size-3])
		require.True(t, ok)
		require.Equal(t, size-3, n)
		require.True(t, bytes.Equal(want, sound), "to %d", to)
	}
}

func TestLongCopyThatFaultsHalfWay(t *testing.T) {
	const size = 128 << 10
	half, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(half)) }()
	require.NoError(t, unix.Mprotect(half[size/2:], unix.PROT_NONE))

	n, ok := guarded.Copy(make([]byte, size), half)
	assert.False(t, ok)
	assert.Zero(t, n)
	n, ok = guarded.Copy(half, make([]byte, size))
	assert.False(t, ok)
	assert.Zero(t, n)
}
