//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

func TestHostSaysWhatIsMissing(t *testing.T) {
	root := t.TempDir()
	h := host{verbsClass: root + "/class", nodes: root + "/dev"}
	for _, step := range []struct{ cause, remedy string }{
		{"no RDMA device, and no kernel support", "class/abi_version"},
		{"no RDMA device: load the adapter's driver", "class/uverbs0"},
		{"uverbs0 is missing", "dev/uverbs0"},
		{"rdma_cm is missing: module rdma_ucm", "dev/rdma_cm"},
	} {
		err := h.checkCM()
		require.ErrorIs(t, err, ibv.ErrUnavailable)
		require.ErrorContains(t, err, step.cause)
		assert.Regexp(t, `^.{1,80} \(run rnet doctor\)$`, strings.ReplaceAll(err.Error(), root, ""))
		path := filepath.Join(root, step.remedy)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, nil, 0o600))
	}
	require.NoError(t, h.checkCM())

	require.NoError(t, os.Chmod(h.nodes+"/rdma_cm", 0))
	if os.Geteuid() != 0 {
		require.ErrorIs(t, h.checkCM(), ibv.ErrUnavailable)
		require.ErrorContains(t, h.checkCM(), "read and write access")
	}
}

// forbid makes a node answer as under a device cgroup, with EPERM whatever its mode
// and the user. A namespace's file does that, since it is immutable.
func forbid(t *testing.T, node string) {
	require.NoError(t, os.RemoveAll(node))
	require.NoError(t, os.Symlink("/proc/self/ns/net", node))
}

func TestDeviceCgroupIsSeenBeforeTheLibrariesWait(t *testing.T) {
	h := host{nodes: t.TempDir()}
	forbid(t, h.nodes+"/rdma_cm")
	err := h.checkNode("rdma_cm", "rdma_ucm")
	require.ErrorIs(t, err, ibv.ErrUnavailable)
	require.ErrorIs(t, err, syscall.EPERM)
}

func TestWithoutDevice(t *testing.T) {
	if thisHost.checkVerbs() == nil {
		t.Skip("this host has a device")
	}
	var p Provider
	_, err := p.Listen(netip.MustParseAddrPort("[::]:0"), ibv.ListenOptions{})
	require.ErrorIs(t, err, ibv.ErrUnavailable)
	_, err = p.Resolve(t.Context(), netip.MustParseAddrPort("127.0.0.1:1"), ibv.DialOptions{})
	require.ErrorIs(t, err, ibv.ErrUnavailable)
	_, err = p.OpenDevice("")
	require.ErrorIs(t, err, ibv.ErrUnavailable)
	_, err = p.DeviceNames()
	require.ErrorIs(t, err, ibv.ErrUnavailable)
}

func TestBadArguments(t *testing.T) {
	var p Provider
	loopback := netip.MustParseAddrPort("127.0.0.1:1")
	_, err := p.Listen(netip.AddrPort{}, ibv.ListenOptions{})
	require.ErrorIs(t, err, syscall.EINVAL)
	_, err = p.Listen(loopback, ibv.ListenOptions{Backlog: -1})
	require.ErrorIs(t, err, syscall.EINVAL)
	_, err = p.Resolve(t.Context(), netip.AddrPort{}, ibv.DialOptions{})
	require.ErrorIs(t, err, syscall.EINVAL)
	_, err = p.Resolve(t.Context(), loopback, ibv.DialOptions{Source: netip.MustParseAddrPort("[::1]:0")})
	require.ErrorIs(t, err, syscall.EINVAL)
}

func TestLoadFailuresAreNamed(t *testing.T) {
	_, err := openLibrary("libibverbs.so.0.absent", nil)
	require.ErrorIs(t, err, ibv.ErrUnavailable)
	require.EqualError(t, err, "transport unavailable: cannot load libibverbs.so.0.absent (run rnet doctor)")
	_, err = openLibrary("libc.so.6", map[string]*function{"ibv_absent": {}})
	require.ErrorIs(t, err, ibv.ErrUnavailable)
	require.ErrorContains(t, err, "lacks ibv_absent")
}

// The loader keeps its message for each thread, and crowded goroutines change threads.
func TestLoadFailureIsTheCallersOwn(t *testing.T) {
	var loaders sync.WaitGroup
	for i := range 32 {
		loaders.Go(func() {
			name := fmt.Sprint("libabsent.so.", i)
			for range 200 {
				_, err := openLibrary(name, nil)
				if !assert.EqualError(t, err, "transport unavailable: cannot load "+name+" (run rnet doctor)") {
					return
				}
			}
		})
	}
	loaders.Wait()
}

func TestInstalledLibrariesHaveEverySymbol(t *testing.T) {
	if _, err := openLibrary("librdmacm.so.1", nil); err != nil {
		t.Skip("rdma-core is not installed")
	}
	_, err := New()
	require.NoError(t, err)

	var closeFD, openDir function
	_, err = openLibrary("libc.so.6", map[string]*function{"close": &closeFD, "fdopendir": &openDir})
	require.NoError(t, err)
	require.ErrorIs(t, closeFD.run(^uintptr(0)), syscall.EBADF)
	_, err = openDir.create(^uintptr(0))
	require.ErrorIs(t, err, syscall.EBADF)
}

// fakeKeptContext is a context whose device is a directory, and whose files are
// /dev/null.
func fakeKeptContext(t *testing.T) (context *abi.Context, entry string) {
	entry = filepath.Join(t.TempDir(), "uverbs0")
	require.NoError(t, os.Mkdir(entry, 0o700))
	context = &abi.Context{Device: &abi.Device{}}
	require.Less(t, copy(context.Device.NodePath[:], entry), len(context.Device.NodePath))
	for _, field := range []*int32{&context.CommandFD, &context.AsyncFD} {
		fd, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
		require.NoError(t, err)
		*field = int32(fd)
		t.Cleanup(func() { assert.NoError(t, unix.Close(fd), "the number must stay taken") })
	}
	return context, entry
}

func isDeviceFile(fd int32) bool {
	_, ok := deviceFile(fd)
	return ok
}

func TestKeptContextGoesWithItsDevice(t *testing.T) {
	for name, remove := range map[string]func(entry string) error{
		"removed": os.Remove,
		"replaced": func(entry string) error {
			if err := os.Rename(entry, entry+".old"); err != nil {
				return err
			}
			return os.Mkdir(entry, 0o700)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				k := cmContextTable{byFD: map[int32]*cmContext{}}
				context, entry := fakeKeptContext(t)
				k.track(context)
				time.Sleep(5 * removalCheckInterval / 2)
				require.True(t, isDeviceFile(context.CommandFD))

				require.NoError(t, remove(entry))
				time.Sleep(removalCheckInterval)
				require.False(t, isDeviceFile(context.CommandFD))
				require.False(t, isDeviceFile(context.AsyncFD))
				k.track(context)
				require.Empty(t, k.byFD, "a placeholder is not watched")
			})
		})
	}
}

func TestReusedDescriptorIsLeftAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := cmContextTable{byFD: map[int32]*cmContext{}}
		context, entry := fakeKeptContext(t)
		k.track(context)
		other, err := os.Open("/dev/zero")
		require.NoError(t, err)
		require.NoError(t, unix.Dup3(int(other.Fd()), int(context.CommandFD), unix.O_CLOEXEC))
		require.NoError(t, other.Close())

		require.NoError(t, os.Remove(entry))
		time.Sleep(3 * removalCheckInterval / 2)
		require.True(t, isDeviceFile(context.CommandFD))
		require.True(t, isDeviceFile(context.AsyncFD))
	})
}
