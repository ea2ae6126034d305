package shm

import (
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const aloneVariable = "RNET_SHM_TEST_ALONE"

// unavailable skips a test that this machine cannot run, except in CI.
func unavailable(t testing.TB, why ...any) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatal(why...)
	}
	t.Skip(why...)
}

func isAlone() bool { return os.Getenv(aloneVariable) != "" }

// alone runs the calling test again in a process of its own, and is true there.
func alone(t *testing.T, attr *syscall.SysProcAttr, env ...string) bool {
	t.Helper()
	if isAlone() {
		return true
	}
	cmd := exec.Command("/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env, cmd.SysProcAttr = append(append(os.Environ(), aloneVariable+"=1"), env...), attr
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		unavailable(t, "cannot start the process:", err)
	}
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	return false
}

// mappedAs is a new user namespace that maps only hostUser, as user.
func mappedAs(user, hostUser int) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: user, HostID: hostUser, Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: 0, HostID: os.Getegid(), Size: 1}},
		Credential:  &syscall.Credential{Uid: uint32(user), NoSetGroups: true},
	}
}

// inOwnNetwork is alone, as root of a new network namespace with these addresses.
func inOwnNetwork(t *testing.T, addrs ...string) bool {
	t.Helper()
	attr := mappedAs(0, os.Geteuid())
	attr.Cloneflags |= unix.CLONE_NEWNET | unix.CLONE_NEWNS
	if !alone(t, attr) {
		return false
	}
	setUpLoopback(addrs...)
	return true
}

// otherNetwork returns a function that runs calls on one thread, in a new
// network namespace with these addresses.
func otherNetwork(t *testing.T, addrs ...string) (run func(func())) {
	calls, done := make(chan func()), make(chan struct{})
	t.Cleanup(func() { close(calls) })
	go func() {
		runtime.LockOSThread() // for good, so that the thread runs nothing else
		for call := range calls {
			call()
			done <- struct{}{}
		}
	}()
	run = func(call func()) { calls <- call; <-done }
	run(func() {
		must(0, unix.Unshare(unix.CLONE_NEWNET))
		setUpLoopback(addrs...)
	})
	return run
}

// setUpLoopback takes at most one IPv4 address.
func setUpLoopback(addrs ...string) {
	fd := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))
	defer closeAll(fd)
	up := must(unix.NewIfreq("lo"))
	up.SetUint16(unix.IFF_UP)
	must(0, unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, up))
	for _, text := range addrs {
		addr := netip.MustParseAddr(text)
		if addr.Is4() {
			alias := must(unix.NewIfreq("lo:1"))
			must(0, alias.SetInet4Addr(addr.AsSlice()))
			must(0, unix.IoctlIfreq(fd, unix.SIOCSIFADDR, alias))
			continue
		}
		fd6 := must(unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))
		request := struct {
			addr          [16]byte
			prefix, index uint32
		}{addr.As16(), 64, 1}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd6), unix.SIOCSIFADDR, uintptr(unsafe.Pointer(&request))); errno != 0 {
			panic(errno)
		}
		closeAll(fd6)
		// The kernel finishes adding an IPv6 address in the background.
		for !must(isLocal(addr, 1)) {
			runtime.Gosched()
		}
	}
}

func setSysctl(name, value string) {
	must(0, os.WriteFile("/proc/sys/net/ipv4/"+name, []byte(value), 0))
}
