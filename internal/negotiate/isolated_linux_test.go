package negotiate

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const envIsolated = "RNET_TEST_ISOLATED"

// TestIsolatedChild obeys the lines of its input, and answers each with one.
func TestIsolatedChild(t *testing.T) {
	if os.Getenv(envIsolated) == "" {
		t.Skip("only other tests run this")
	}
	unix.Umask(0o777)
	h := Default()
	h.sharedGrace, h.sharedWait = patience, patience
	var ln net.Listener
	report := func(conn net.Conn) { fmt.Println(TransportOf(conn), FallbackOf(conn)) }
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		var err error
		switch words := strings.Fields(input.Text()); words[0] {
		case "mount":
			require.NoError(t, unix.Mount(words[1], words[2], "", unix.MS_BIND, ""))
			if words[3] == "ro" {
				require.NoError(t, unix.MountSetattr(unix.AT_FDCWD, words[2], 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}))
			}
			fmt.Println()
		case "ip":
			out, err := exec.Command("ip", words[1:]...).CombinedOutput()
			require.NoError(t, err, "%s", out)
			fmt.Println()
		case "listen":
			ln, err = Listen(t.Context(), "tcp", ":7000", ListenConfig{})
			require.NoError(t, err)
			fmt.Println()
		case "accept":
			conn := accept(t, ln)
			report(conn)
			_, err = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
			require.NoError(t, err)
			require.NoError(t, conn.Close())
		case "dial":
			conn, err := Dial(t.Context(), "tcp", serverPort, patient)
			report(closing(t, conn, err))
			e := echo{t: t, client: conn, server: conn}
			e.awaitCarrier(TransportOf(conn))
			sayAndCloseWrite(t, conn, "goodbye")
			requireStream(t, conn, "goodbye")
		}
	}
}

// An isolated is a process with user, PID, mount and network namespaces of its own.
type isolated struct {
	child
	input io.Writer
}

// isolate runs one as uid and gid, which it sees as 0. It finds the bridge's folder at a path of its own.
func (b *bridge) isolate(addr string, uid, gid int, mode string) isolated {
	t := b.t
	inside := filepath.Join(filepath.Dir(b.dir), fmt.Sprint("mount", b.links))
	require.NoError(t, os.Mkdir(inside, 0o755))
	c := isolated{child: child{t, exec.Command("/proc/self/exe", "-test.run=^TestIsolatedChild$"), make(chan string, 1<<10)}}
	c.cmd.Env, c.cmd.Stderr, c.cmd.Dir = append(os.Environ(), envIsolated+"=1", `RNET_SHM_DIR="`+filepath.Base(inside)+`/"`), os.Stderr, filepath.Dir(inside)
	c.cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: uid, Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: gid, Size: 1}},
		Credential:  &syscall.Credential{NoSetGroups: true},
	}
	var err error
	c.input, err = c.cmd.StdinPipe()
	require.NoError(t, err)
	out, err := c.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, c.cmd.Start())
	t.Cleanup(c.kill)
	go func() {
		for scanner := bufio.NewScanner(out); scanner.Scan(); {
			c.lines <- scanner.Text()
		}
	}()

	b.links++
	link := fmt.Sprint("eth", b.links)
	b.ip(fmt.Sprint("link add ", link, " type veth peer name eth0 netns ", c.cmd.Process.Pid), "link set "+link+" master br0 up")
	for _, command := range []string{"mount " + b.dir + " " + inside + " " + mode, "ip addr add " + addr + "/24 dev eth0", "ip link set eth0 up", "ip link show eth0"} {
		require.Empty(t, c.ask(command))
	}
	b.ip("link show " + link)
	return c
}

func (c isolated) ask(command string) string {
	c.t.Helper()
	_, err := fmt.Fprintln(c.input, command)
	require.NoError(c.t, err)
	return c.line()
}

// newOpenBridge returns one whose folder any user can get to.
func newOpenBridge(t *testing.T, mode os.FileMode) *bridge {
	parent, err := os.MkdirTemp("", "rnet")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(parent) })
	dir := filepath.Join(parent, "shared")
	require.NoError(t, os.Mkdir(dir, 0))
	require.NoError(t, os.Chmod(dir, mode))
	require.NoError(t, os.Chmod(parent, 0o755))
	return newBridge(t, dir)
}

const onSHM = "shm <nil>"

func TestFolderCrossesEveryKindOfNamespace(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	b := newOpenBridge(t, 0o700)
	client, server := b.isolate(clientAddr, 0, 0, "ro"), b.isolate(serverAddr, 0, 0, "rw")
	server.ask("listen")
	require.Equal(t, onSHM, client.ask("dial"))
	require.Equal(t, onSHM, server.ask("accept"))

	other := b.isolate("198.51.100.4", 0, 0, "rw")
	stale := namesIn(t, b.dir, "*")
	require.Len(t, stale, 3, "a sign, its socket and a door")
	other.ask("listen")
	live := namesIn(t, b.dir, "*")
	require.Subset(t, live, stale)
	require.Len(t, live, 5)

	server.kill()
	b.isolate("198.51.100.5", 0, 0, "rw").ask("listen")
	for _, name := range live {
		_, err := os.Lstat(name)
		assert.Equal(t, slices.Contains(stale, name), err != nil, name)
	}
}

func TestListenerSaysThatItsFolderIsReadOnly(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	b := newOpenBridge(t, 0o700)
	client, server := b.isolate(clientAddr, 0, 0, "rw"), b.isolate(serverAddr, 0, 0, "ro")
	server.ask("listen")
	assert.Regexp(t, "^tcp .*no listener in the shared folder", client.ask("dial"))
	assert.Regexp(t, "^tcp .*cannot use the shared folder .*: read-only file system", server.ask("accept"))
}

func TestFolderPermissionsChooseTheUsers(t *testing.T) {
	if ids, _ := os.ReadFile("/proc/self/uid_map"); os.Geteuid() != 0 || !bytes.Contains(ids, []byte("4294967295")) {
		t.Skip("only root can run as other users")
	}
	if !inSandbox(t) {
		return
	}
	const owner, group = 60001, 60000
	b := newOpenBridge(t, 0o750)
	require.NoError(t, os.Chown(b.dir, owner, group))
	server := b.isolate(serverAddr, owner, owner, "rw")
	server.ask("listen")

	require.Equal(t, onSHM, b.isolate(clientAddr, 60002, group, "rw").ask("dial"))
	require.Equal(t, onSHM, server.ask("accept"))

	assert.Regexp(t, "^tcp .*cannot use the shared folder .*: permission denied", b.isolate("198.51.100.4", 60003, 60003, "rw").ask("dial"))
	assert.Regexp(t, "^tcp ", server.ask("accept"))

	// As setfacl -m u:60004:rx,d:u:60004:rx does.
	acl := binary.LittleEndian.AppendUint32(nil, 2)
	for _, entry := range []struct {
		Tag, Perm uint16
		ID        uint32
	}{{0x01, 7, 0}, {0x02, 5, 60004}, {0x04, 5, 0}, {0x10, 5, 0}, {0x20, 0, 0}} {
		acl, _ = binary.Append(acl, binary.LittleEndian, entry)
	}
	require.NoError(t, unix.Setxattr(b.dir, "system.posix_acl_access", acl, 0))
	require.NoError(t, unix.Setxattr(b.dir, "system.posix_acl_default", acl, 0))
	server.kill()
	server = b.isolate("198.51.100.5", owner, owner, "rw")
	server.ask("ip addr add " + serverAddr + "/24 dev eth0")
	server.ask("listen")
	require.Equal(t, onSHM, b.isolate("198.51.100.6", 60004, 60004, "rw").ask("dial"))
}
