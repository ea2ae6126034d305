//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
)

// inChild reports whether this is a process of the test's own. If not, it runs
// the test again in one.
func inChild(t *testing.T, attr *syscall.SysProcAttr) bool {
	const mark = "RDMACORE_TEST_CHILD"
	if os.Getenv(mark) != "" {
		return true
	}
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$", "-test.v")
	cmd.Env, cmd.SysProcAttr = append(os.Environ(), mark+"=1"), attr
	output, err := cmd.CombinedOutput()
	if _, started := errors.AsType[*exec.ExitError](err); err != nil && !started && os.Getenv("CI") != "true" {
		t.Skip("this machine gives no namespace:", err)
	}
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS: "+t.Name())
	return false
}

// setAddress gives the loopback interface of socket's namespace a second address.
func setAddress(t *testing.T, socket int, ip string) {
	request, err := unix.NewIfreq("lo:1")
	require.NoError(t, err)
	require.NoError(t, request.SetInet4Addr(netip.MustParseAddr(ip).AsSlice()))
	require.NoError(t, unix.IoctlIfreq(socket, unix.SIOCSIFADDR, request))
}

func TestListenerFollowsTheAddressesOfItsNamespace(t *testing.T) {
	if !inChild(t, &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}) {
		return
	}
	kernels := readLinkAddrs
	f := newFakeCM(t)
	readLinkAddrs = kernels
	f.plug("irdma0", iWARP, nil, "10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.9")
	open := func(ip string) int {
		socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		require.NoError(t, err)
		t.Cleanup(func() { _ = unix.Close(socket) })
		setAddress(t, socket, ip)
		return socket
	}
	open("10.0.0.9")

	runtime.LockOSThread() // The thread ends with the test.
	require.NoError(t, unix.Unshare(unix.CLONE_NEWNET))
	inner := open("10.0.0.1")
	mustListen(t, "[::]:80", ibv.ListenOptions{})
	assert.Equal(t, []string{"10.0.0.1"}, f.listening(80))
	// The first change could be met by the look that follows every Listen.
	for _, ip := range []string{"10.0.0.2", "10.0.0.3"} {
		setAddress(t, inner, ip)
		f.awaitListening(80, ip)
	}
	require.ErrorIs(t, dialError(t, "127.0.0.1:80", avoidTCP), ibv.ErrTCPPorts)
}

func dialError(t *testing.T, dst string, path ibv.Path) error {
	_, err := new(Provider).Resolve(t.Context(), netip.MustParseAddrPort(dst), ibv.DialOptions{Path: path})
	return err
}

func TestChangeOfUserIsNamed(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root has another group to change to")
	}
	if !inChild(t, nil) {
		return
	}
	newFakeCM(t).plug("mlx5_0", roce, nil, "10.0.0.1")
	require.NoError(t, mustListen(t, "[::]:80", ibv.ListenOptions{}).Close())
	require.NoError(t, syscall.Setgid(65534))
	_, err := tryListen(t, "[::]:80", ibv.ListenOptions{})
	for _, err := range []error{err, dialError(t, "10.0.0.1:80", ibv.Path{})} {
		require.ErrorIs(t, err, ibv.ErrUnavailable)
		require.ErrorContains(t, err, "changes its user or groups")
	}
}

func TestRefusedCommandIsExplained(t *testing.T) {
	f := newFakeCM(t)
	f.plug("mlx5_0", roce, nil, "10.0.0.1")
	f.optionErrno = syscall.EACCES
	err := dialError(t, "10.0.0.1:80", ibv.Path{AckTimeout: 1})
	require.ErrorIs(t, err, syscall.EACCES)
	require.ErrorIs(t, err, errCredentials)
	require.NotErrorIs(t, stepError("route resolution", err), ibv.ErrNoRoute)
	require.NotErrorIs(t, lib.bindAddr.failure(syscall.EACCES), errCredentials, "a low port")
}

func requireLimit(t *testing.T, err error, limit, remedy string) {
	t.Helper()
	var shortage *ibv.LimitError
	require.ErrorAs(t, err, &shortage)
	assert.Equal(t, limit, shortage.Limit)
	assert.Contains(t, shortage.Remedy, remedy)
	assert.NotErrorIs(t, err, ibv.ErrUnavailable)
}

// withLimit lowers a soft limit while do runs.
func withLimit(t *testing.T, resource int, value uint64, do func()) {
	var saved unix.Rlimit
	require.NoError(t, unix.Getrlimit(resource, &saved))
	require.NoError(t, unix.Setrlimit(resource, &unix.Rlimit{Cur: min(value, saved.Max), Max: saved.Max}))
	defer func() { require.NoError(t, unix.Setrlimit(resource, &saved)) }()
	do()
}

func TestShortagesNameTheirLimit(t *testing.T) {
	if !inChild(t, nil) {
		return
	}
	withLimit(t, unix.RLIMIT_NOFILE, 0, func() {
		_, err := New()
		requireLimit(t, err, "file descriptors", "ulimit -n")
	})
	if _, err := New(); err != nil {
		require.ErrorIs(t, err, ibv.ErrUnavailable, "the shortage is not remembered")
	}

	newFakeCM(t).plug("mlx5_0", roce, nil, "10.0.0.1")
	// One limit after another fails each step of Listen in turn.
	for limit, done := uint64(0), false; !done; limit++ {
		withLimit(t, unix.RLIMIT_NOFILE, limit, func() {
			_, err := tryListen(t, "[::]:80", ibv.ListenOptions{})
			if done = err == nil; !done {
				requireLimit(t, err, "file descriptors", "ulimit -n")
			}
		})
	}

	withLimit(t, unix.RLIMIT_AS, 1<<46, func() {
		_, err := mapMemory(1 << 46)
		requireLimit(t, err, "address space", "ulimit -v")
		require.ErrorIs(t, err, syscall.ENOMEM)
	})
	withLimit(t, unix.RLIMIT_MEMLOCK, 0, func() {
		for _, errno := range []syscall.Errno{syscall.EPERM, syscall.ENOMEM} {
			err := explainPinning(commandError("ibv_reg_mr", errno))
			requireLimit(t, err, "locked memory", "RLIMIT_MEMLOCK may be too low")
			require.ErrorIs(t, err, syscall.ENOMEM)
		}
		require.NotErrorIs(t, explainPinning(syscall.EINVAL), syscall.ENOBUFS)
	})
}
