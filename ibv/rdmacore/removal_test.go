//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

// TestDeviceRemovalAndReturn deletes a Soft-RoCE device, so it runs only where
// RNET_TEST_RDMA_LINK=device,interface gives it one to spare.
func TestDeviceRemovalAndReturn(t *testing.T) {
	name, netdev, ok := strings.Cut(os.Getenv("RNET_TEST_RDMA_LINK"), ",")
	if !ok {
		t.Skip("RNET_TEST_RDMA_LINK is not set")
	}
	l := newLab(t)
	own := l.ips[0]
	link := func(args ...string) *exec.Cmd {
		return exec.CommandContext(l.ctx, "rdma", append([]string{"link"}, args...)...)
	}
	listeners := []ibv.Listener{l.listen(own, ibv.ListenOptions{}), l.listen(netip.IPv4Unspecified(), ibv.ListenOptions{})}
	restore := func() {
		require.NoError(t, link("add", name, "type", "rxe", "netdev", netdev).Run())
		for _, listener := range listeners {
			l.awaitService(listener, own)
		}
	}

	client, server := l.connect(listeners[0], own, ibv.DialOptions{})
	deletion := link("delete", name)
	require.NoError(t, deletion.Start())
	for _, e := range []*end{client, server} {
		l.hear(e, ibv.EventDeviceRemoved)
	}
	_, err := client.Device().AllocPD()
	require.ErrorIs(t, err, syscall.ENETDOWN)
	client.release()
	server.release()
	require.NoError(t, deletion.Wait())
	restore()

	// Now only librdmacm has the device open.
	require.NoError(t, link("delete", name).Run())
	restore()
}

// mayChangeLinks skips the test outside a guest that is its own, and returns the
// interface under the device.
func mayChangeLinks(t *testing.T) (netdev string) {
	_, netdev, ok := strings.Cut(os.Getenv("RNET_TEST_RDMA_LINK"), ",")
	if !ok {
		t.Skip("RNET_TEST_RDMA_LINK is not set")
	}
	return netdev
}

// change runs a command, and at the end of the test the one that undoes it.
func (l *lab) change(do, undo string) {
	run := func(line string) {
		words := strings.Fields(line)
		output, err := exec.CommandContext(l.ctx, words[0], words[1:]...).CombinedOutput()
		require.NoError(l.t, err, "%s: %s", line, output)
	}
	run(do)
	if undo != "" {
		l.t.Cleanup(func() { run(undo) })
	}
}

func TestDeviceLaterAddress(t *testing.T) {
	netdev, l := mayChangeLinks(t), newLab(t)
	listener := l.listen(netip.IPv6Unspecified(), ibv.ListenOptions{})
	l.change("ip address add 198.18.9.1/24 dev "+netdev, "ip address delete 198.18.9.1/24 dev "+netdev)
	l.awaitService(listener, netip.MustParseAddr("198.18.9.1"))
}

// TestDeviceBesideSoftIWARP adds a siw device, whose ports the kernel's TCP shows.
func TestDeviceBesideSoftIWARP(t *testing.T) {
	if os.Getenv("RNET_TEST_SIW") == "" {
		t.Skip("RNET_TEST_SIW is not set, and Debian's kernels have no siw")
	}
	mayChangeLinks(t)
	l, soft := newLab(t), netip.MustParseAddr("198.18.8.1")
	avoiding := ibv.ListenOptions{Path: avoidTCP}
	early, taking := l.listen(netip.IPv6Unspecified(), avoiding), l.listen(netip.IPv6Unspecified(), ibv.ListenOptions{})
	l.change("ip link add soft0 type veth peer name soft1", "ip link delete soft0")
	for _, line := range []string{"ip address add 198.18.8.1/24 dev soft0", "ip link set soft0 up", "ip link set soft1 up"} {
		l.change(line, "")
	}
	l.change("rdma link add siw0 type siw netdev soft0", "rdma link delete siw0")
	defer func() { assert.NoError(t, taking.Close()) }()
	// Sockets that listen are listed in state 0A.
	onTCP := func(listener ibv.Listener) bool {
		table, err := os.ReadFile("/proc/net/tcp")
		assert.NoError(t, err)
		return strings.Contains(string(table), fmt.Sprintf(":%04X 00000000:0000 0A", listener.Addr().Port()))
	}
	require.Eventually(t, func() bool { return onTCP(taking) }, hangGuard, rebindInterval)

	late := l.listen(netip.IPv6Unspecified(), avoiding)
	for _, listener := range []ibv.Listener{early, late} {
		l.awaitService(listener, l.ips[0])
		assert.False(t, onTCP(listener))
	}
	_, err := l.Listen(netip.AddrPortFrom(soft, 0), avoiding)
	require.ErrorIs(t, err, ibv.ErrTCPPorts)
	_, err = l.Resolve(l.ctx, withIP(taking.Addr(), soft), ibv.DialOptions{Path: avoidTCP})
	require.ErrorIs(t, err, ibv.ErrTCPPorts)

	// A TCP server has the port, so siw refuses it, and Soft-RoCE still serves.
	plain, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(soft, 0)))
	require.NoError(t, err)
	defer plain.Close()
	beside, err := l.Listen(withIP(netip.MustParseAddrPort(plain.Addr().String()), netip.IPv6Unspecified()), ibv.ListenOptions{})
	require.NoError(t, err)
	defer func() { assert.NoError(t, beside.Close()) }()
	l.awaitService(beside, l.ips[0])
}

// awaitService dials until a request gets through to the listener.
func (l *lab) awaitService(listener ibv.Listener, ip netip.Addr) {
	// arrived closes before the dialer is refused, so that no dial follows, which
	// nobody would answer.
	arrived, served := make(chan struct{}), make(chan error, 1)
	go func() {
		request, err := listener.Accept()
		close(arrived)
		if err == nil {
			err = request.Close()
		}
		served <- err
	}()
	for {
		if endpoint, err := l.Resolve(l.ctx, withIP(listener.Addr(), ip), ibv.DialOptions{}); err == nil {
			e, err := l.equip(endpoint)
			require.NoError(l.t, err)
			_, err = e.Connect(l.ctx, e.params)
			assert.ErrorIs(l.t, err, syscall.ECONNREFUSED)
			e.release()
		}
		select {
		case <-arrived:
			require.NoError(l.t, <-served)
			return
		default:
			time.Sleep(rebindInterval)
		}
	}
}
