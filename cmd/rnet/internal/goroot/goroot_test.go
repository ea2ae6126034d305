//go:build unix

package goroot

import (
	"go/version"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The tests of package gotool build programs with these roots.

func goSays(t *testing.T, args ...string) string {
	out, err := exec.CommandContext(t.Context(), "go", args...).Output()
	require.NoError(t, err)
	return strings.TrimSpace(string(out))
}

func installed(t *testing.T) Toolchain {
	return Toolchain{goSays(t, "env", "GOROOT"), goSays(t, "env", "GOVERSION")}
}

func newCache(t *testing.T) Cache {
	sources := Sources{Rnet: os.DirFS("../../../..")}
	sources.Sys = os.DirFS(goSays(t, "list", "-m", "-f", "{{.Dir}}", SysModule))
	sources.Purego = os.DirFS(goSays(t, "list", "-m", "-f", "{{.Dir}}", PuregoModule))
	return Cache{Dir: t.TempDir(), Sources: func() (Sources, error) { return sources, nil }}
}

func entriesOf(t *testing.T, c Cache) []string {
	names, err := filepath.Glob(filepath.Join(c.Dir, "*"))
	require.NoError(t, err)
	return names
}

func TestTheGoOfTheseTestsIsSupported(t *testing.T) {
	assert.Contains(t, Releases, version.Lang(strings.Fields(runtime.Version())[0]))
}

func TestOtherReleasesAreRefused(t *testing.T) {
	toolchain := installed(t)
	for _, toolchain.Version = range []string{"go1.25.9", "go1.28rc1", "devel +abc", ""} {
		_, err := patchGo(toolchain)
		assert.ErrorContains(t, err, "it supports go1.26 and go1.27")
	}
	for _, toolchain.Version = range []string{"go1.26.0 X:jsonv2", "go1.27rc1", "go1.26.8-X:nodwarf5"} {
		_, err := patchGo(toolchain)
		assert.NoError(t, err)
	}
}

func TestAnUnknownNetIsRefused(t *testing.T) {
	toolchain, cache := installed(t), newCache(t)
	for _, c := range []struct{ file, old, altered, want string }{
		{"net/fd_posix.go", "Write(p []byte)", "Write(b []byte)", "has no func (fd *netFD) Write(p []byte)"},
		{"net/tcpsock_posix.go", ") listenTCPProto(", ") listenProto(", "has no func (sl *sysListener) listenTCPProto"},
		{"net/fd_posix.go", "type netFD struct", "type socket struct", "no struct netFD"},
		{"net/tcpsock.go", "type TCPConn struct", "func (c *TCPConn) Peek() { c.fd.pfd.Read(nil) }\ntype TCPConn struct", "TCPConn.Peek in net/tcpsock.go"},
		{"net/net.go", "type conn struct", "type conn conn struct", "net/net.go:"},
		{"syscall/syscall_unix.go", "func Read(", "func Take(", "package syscall has no func Read"},
		{"runtime/rt0_linux_arm64.s", "_rt0_arm64(SB)", "elsewhere(SB)", "another entry point"},
	} {
		original, err := os.ReadFile(filepath.Join(toolchain.Root, "src", c.file))
		require.NoError(t, err)
		altered := Toolchain{t.TempDir(), toolchain.Version}
		_, err = write(altered.Root, toolchain.Root, files{"src/" + c.file: []byte(strings.Replace(string(original), c.old, c.altered, 1))})
		require.NoError(t, err)
		_, err = cache.Root(altered)
		assert.ErrorContains(t, err, "not the Go that this rnet knows")
		assert.ErrorContains(t, err, c.want)
		assert.Empty(t, entriesOf(t, cache))
	}
}

func TestPatchesKeepLineNumbers(t *testing.T) {
	toolchain := installed(t)
	changed, err := patchGo(toolchain)
	require.NoError(t, err)
	for _, name := range []string{"src/net/fd_posix.go", "src/net/tcpsock_posix.go", "src/syscall/syscall_unix.go"} {
		original, err := os.ReadFile(filepath.Join(toolchain.Root, name))
		require.NoError(t, err)
		assert.Greater(t, len(changed[name]), len(original))
		assert.Equal(t, strings.Count(string(original), "\n"), strings.Count(string(changed[name]), "\n"))
	}
}

func TestTheCacheStaysWhole(t *testing.T) {
	toolchain, cache := installed(t), newCache(t)
	atOnce := func() string {
		var makers sync.WaitGroup
		for range 3 {
			makers.Go(func() {
				root, err := cache.Root(toolchain)
				assert.NoError(t, err)
				assert.True(t, isWhole(root))
			})
		}
		makers.Wait()
		require.Len(t, entriesOf(t, cache), 1)
		return entriesOf(t, cache)[0]
	}
	root := atOnce()
	assert.Equal(t, toolchain.Root, Original(root))
	assert.Equal(t, toolchain.Root, Original(toolchain.Root))

	require.NoError(t, os.RemoveAll(filepath.Join(root, "src", twinPath)))
	require.NoError(t, os.Truncate(filepath.Join(root, "src/net/fd_posix.go"), 0))
	require.False(t, isWhole(root))
	assert.Equal(t, root, atOnce())

	// An interrupted build has left its scratch, and another rnet its root.
	old := time.Now().Add(-rootLifetime - time.Hour)
	abandoned, inUse := cache.scratch(), cache.scratch()
	require.NoError(t, os.Mkdir(abandoned, 0o777))
	require.NoError(t, os.Mkdir(inUse, 0o777))
	require.NoError(t, os.Chtimes(abandoned, old, old))
	require.NoError(t, os.Chtimes(filepath.Join(root, manifestName), old, old))
	cache.Maker = []byte("newer")
	newer, err := cache.Root(toolchain)
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{newer, inUse}, entriesOf(t, cache))
	assert.FileExists(t, filepath.Join(toolchain.Root, "src/fmt/print.go"), "removal follows no link")
}
