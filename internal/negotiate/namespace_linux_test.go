package negotiate

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const envSandboxed = "RNET_TEST_SANDBOXED"

// needsNAT skips a test that has no nft. It comes before inSandbox.
func needsNAT(t *testing.T) {
	t.Helper()
	if _, err := exec.LookPath("nft"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("this needs the nft command:", err)
	}
}

// inSandbox runs the calling test again in user and network namespaces of its
// own, where it may make others. It returns true there.
func inSandbox(t *testing.T) bool {
	if os.Getenv(envSandboxed) != "" {
		require.NoError(t, exec.Command("ip", "link", "set", "lo", "up").Run())
		return true
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+regexp.QuoteMeta(t.Name())+"$")
	cmd.Env = append(os.Environ(), envSandboxed+"=1", "GORACE=atexit_sleep_ms=0")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	if os.Geteuid() == 0 {
		// Only the true root may have the kernel load a module for IPsec.
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	}
	probe := exec.Command("ip", "link", "set", "lo", "up")
	probe.SysProcAttr = cmd.SysProcAttr
	if err := probe.Run(); err != nil && os.Getenv("CI") != "true" {
		t.Skip("this needs the ip command and namespaces:", err)
	}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name()+" (")
	return false
}

// A namespace is a thread in a network namespace of its own.
type namespace struct {
	t     *testing.T
	calls chan func()
	tid   int
}

func newNamespace(t *testing.T) *namespace {
	n := &namespace{t: t, calls: make(chan func())}
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		for call := range n.calls {
			call()
		}
	}()
	t.Cleanup(func() { close(n.calls) })
	require.NoError(t, n.do(func() error {
		n.tid = unix.Gettid()
		return unix.Unshare(unix.CLONE_NEWNET)
	}))
	n.ip("link set lo up")
	return n
}

func (n *namespace) do(call func() error) error {
	done := make(chan error)
	n.calls <- func() { done <- call() }
	return <-done
}

func (n *namespace) ip(commands ...string) {
	n.t.Helper()
	for _, command := range commands {
		var out []byte
		err := n.do(func() (err error) {
			out, err = exec.Command("ip", strings.Fields(command)...).CombinedOutput()
			return err
		})
		require.NoError(n.t, err, "ip %s: %s", command, out)
	}
}

// join connects two namespaces by a link of the given name, and waits until it is up.
func (n *namespace) join(other *namespace, link string) {
	n.ip("link add " + link + " type veth peer name " + link + " netns " + strconv.Itoa(other.tid))
	n.ip("link set " + link + " up")
	other.ip("link set " + link + " up")
	for _, end := range []*namespace{n, other} {
		end.ip("link show " + link) // this hastens the kernel, which may take a second
		require.Eventually(n.t, func() (running bool) {
			_ = end.do(func() error {
				found, err := net.InterfaceByName(link)
				running = err == nil && found.Flags&net.FlagRunning != 0
				return nil
			})
			return running
		}, patience, time.Millisecond)
	}
}

func (n *namespace) listen(p process, address string, cfg ListenConfig) (ln net.Listener) {
	n.t.Helper()
	err := n.do(func() (err error) {
		ln, err = p.Listen("tcp", address, cfg)
		return err
	})
	return closing(n.t, ln, err)
}

func (n *namespace) dial(p process, address string, cfg DialConfig) (conn net.Conn) {
	n.t.Helper()
	err := n.do(func() (err error) {
		conn, err = p.Dial("tcp", address, cfg)
		return err
	})
	return closing(n.t, conn, err)
}

func TestListenerChecksAddressesInItsOwnNamespace(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	p, there := newProcess(t, HostConfig{SHM: newSHM(t)}), newNamespace(t)
	there.ip("addr add 198.51.100.1/32 dev lo", "addr add 2001:db8::1/128 dev lo nodad")
	ln := there.listen(p, ":7000", ListenConfig{})
	for _, address := range []string{"198.51.100.1:7000", "[2001:db8::1]:7000"} {
		client := there.dial(p, address, patient)
		requireTransport(t, SHM, client)
		requireExactStreams(t, client, accept(t, ln))
	}

	require.NoError(t, exec.Command("ip", "addr", "add", "198.51.100.2/32", "dev", "lo").Run())
	elsewhere := addrPortOf(&net.TCPAddr{IP: net.IPv4(198, 51, 100, 2), Port: 1})
	assert.False(t, negotiator(ln).onHostOf(SHM, elsewhere, elsewhere))
}

func TestFailuresAreRememberedForOneNamespace(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	p, there := newProcess(t, HostConfig{SHM: newSHM(t)}), newNamespace(t)
	plain, _ := newProcess(t, HostConfig{SHM: newSHM(t)}).squat(SHM)
	cfg := DialConfig{NegotiationTimeout: brief}
	p.dial(plain, cfg)
	p.freezeMemory()
	require.ErrorContains(t, FallbackOf(p.dial(plain, cfg)), "remembered")

	nowhere := newProcess(t, HostConfig{})
	ln := there.listen(nowhere, plain.Addr().String(), ListenConfig{})
	client := there.dial(p, plain.Addr().String(), cfg)
	assert.NotContains(t, FallbackOf(client).Error(), "remembered")
	requireExactStreams(t, client, accept(t, ln))
}

func TestWildcardLeadsWhereTheKernelTakesIt(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	p := newProcess(t, HostConfig{SHM: newSHM(t)})
	ln, err := p.Listen("tcp", ":7000", ListenConfig{})
	closing(t, ln, err)
	for _, address := range []string{":7000", "0.0.0.0:7000", "[::]:7000"} {
		for _, local := range []string{"", "0.0.0.0", "::", "127.0.0.5", "::1"} {
			cfg := patient
			cfg.Net.LocalAddr = &net.TCPAddr{IP: net.ParseIP(local)}
			conn, err := p.Dial("tcp", address, cfg)
			closing(t, conn, err)
			assert.Equal(t, SHM, TransportOf(conn), "to %s from %s: %v", address, local, FallbackOf(conn))
		}
	}
}

func TestPortsAndAddressesAreThoseOfTCP(t *testing.T) {
	if !inSandbox(t) {
		return
	}
	const ports = 20
	require.NoError(t, os.WriteFile("/proc/sys/net/ipv4/ip_local_port_range", []byte(fmt.Sprint(40000, 40000+ports-1)), 0))
	// exhaust dials each listener until the ports run out, and then resets the connections.
	exhaust := func(t *testing.T, listen func(address string) (net.Listener, error), dial func(address string) (net.Conn, error)) int {
		live := map[string]bool{}
		for _, address := range []string{"127.0.0.1:7000", "127.0.0.1:7001", "127.0.0.2:7000"} {
			ln, err := listen(address)
			defer closing(t, ln, err).Close()
			for {
				client, err := dial(address)
				if errors.Is(err, syscall.EADDRNOTAVAIL) {
					break
				}
				require.NoError(t, err)
				server := accept(t, ln)
				defer reset(client.(resettableConn))
				defer reset(server.(resettableConn))
				addrs := fmt.Sprint(client.LocalAddr(), client.RemoteAddr())
				require.Equal(t, addrs, fmt.Sprint(server.RemoteAddr(), server.LocalAddr()))
				require.NotContains(t, live, addrs)
				live[addrs] = true
			}
		}
		return len(live)
	}
	want := exhaust(t,
		func(address string) (net.Listener, error) { return net.Listen("tcp", address) },
		func(address string) (net.Conn, error) { return net.Dial("tcp", address) })
	require.Equal(t, 3*ports, want)
	onEachTransport(t, func(t *testing.T, transport Transport, spawn func() process) {
		for _, transports := range [][]Transport{nil, {transport}} {
			client, server, cfg := spawn(), spawn(), patient
			cfg.Transports = transports
			assert.Equal(t, want, exhaust(t,
				func(address string) (net.Listener, error) { return server.Listen("tcp", address, ListenConfig{}) },
				func(address string) (net.Conn, error) {
					conn, err := client.Dial("tcp", address, cfg)
					if err == nil {
						requireTransport(t, transport, conn)
					}
					return conn, err
				}), "Transports %v", transports)
		}
	})
}
