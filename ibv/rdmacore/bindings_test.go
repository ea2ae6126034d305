//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"net/netip"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

const roce, iWARP = abi.IBV_TRANSPORT_IB, abi.IBV_TRANSPORT_IWARP

var avoidTCP = ibv.Path{AvoidTCPPorts: true}

func noIPv6(addr netip.AddrPort) syscall.Errno {
	if addr.Addr().Is6() {
		return syscall.EAFNOSUPPORT
	}
	return 0
}

func tryListen(t *testing.T, addr string, opts ibv.ListenOptions) (ibv.Listener, error) {
	l, err := new(Provider).Listen(netip.MustParseAddrPort(addr), opts)
	if err == nil {
		t.Cleanup(func() { assert.NoError(t, l.Close()) })
	}
	return l, err
}

func mustListen(t *testing.T, addr string, opts ibv.ListenOptions) ibv.Listener {
	l, err := tryListen(t, addr, opts)
	require.NoError(t, err)
	return l
}

func TestOneRefusalCostsOnlyItsOwnAddresses(t *testing.T) {
	f := newFakeCM(t)
	f.plain = parseAddrs("192.0.2.1")
	f.plug("erdma_0", iWARP, noIPv6, "10.0.0.1", "fd00::1")
	f.plug("broken_0", iWARP, func(netip.AddrPort) syscall.Errno { return syscall.EINVAL }, "10.0.1.1")
	f.plug("mlx5_0", roce, nil, "10.0.2.1", "fd02::1", "fe80::1")
	for _, c := range []struct {
		addr string
		opts ibv.ListenOptions
		want []string
	}{
		{"[::]:0", ibv.ListenOptions{}, []string{"10.0.0.1", "10.0.2.1", "fd02::1", "fe80::1"}},
		{"[::]:80", ibv.ListenOptions{IPv6Only: true}, []string{"fd02::1", "fe80::1"}},
		{"0.0.0.0:80", ibv.ListenOptions{}, []string{"10.0.0.1", "10.0.2.1"}},
		{"127.0.0.1:80", ibv.ListenOptions{}, []string{"10.0.0.1", "10.0.2.1"}},
		{"[::]:80", ibv.ListenOptions{Path: ibv.Path{Device: "erdma_0"}}, []string{"10.0.0.1"}},
		{"10.0.0.1:0", ibv.ListenOptions{}, []string{"10.0.0.1"}},
	} {
		l := mustListen(t, c.addr, c.opts)
		assert.Equal(t, netip.MustParseAddrPort(c.addr).Addr(), l.Addr().Addr())
		assert.Equal(t, c.want, f.listening(l.Addr().Port()), "%+v", c)
		require.NoError(t, l.Close())
		assert.Empty(t, f.listening(l.Addr().Port()))
	}
}

func TestZoneOfAWildcardIsIgnored(t *testing.T) {
	f := newFakeCM(t)
	f.plug("mlx5_0", roce, nil, "10.0.0.1")
	mustListen(t, "[::%lo]:80", ibv.ListenOptions{})
	assert.Equal(t, []string{"10.0.0.1"}, f.listening(80))
}

func TestListenFailsWhenEveryDeviceRefuses(t *testing.T) {
	newFakeCM(t).plug("erdma_0", iWARP, noIPv6, "10.0.0.1", "fd00::1")
	for _, addr := range []string{"[::]:80", "[fd00::1]:80"} {
		_, err := tryListen(t, addr, ibv.ListenOptions{IPv6Only: true})
		require.ErrorIs(t, err, syscall.EAFNOSUPPORT)
	}
}

func TestPortsClashAsTCPs(t *testing.T) {
	for name, addrs := range map[string][]string{"served": {"10.0.0.1", "fd00::1"}, "no address yet": nil} {
		t.Run(name, func(t *testing.T) {
			newFakeCM(t).plug("mlx5_0", roce, nil, addrs...)
			for _, first := range []string{"0.0.0.0:80", "[::]:80"} {
				held := mustListen(t, first, ibv.ListenOptions{})
				for _, second := range []string{"0.0.0.0:80", "[::]:80", "127.0.0.1:80"} {
					_, err := tryListen(t, second, ibv.ListenOptions{})
					require.ErrorIs(t, err, syscall.EADDRINUSE, "%s, then %s", first, second)
				}
				require.NoError(t, held.Close())
			}
			mustListen(t, "0.0.0.0:80", ibv.ListenOptions{})
			mustListen(t, "[::]:80", ibv.ListenOptions{IPv6Only: true})
		})
	}
}

func TestAddressOnTwoLinksIsNoClash(t *testing.T) {
	f := newFakeCM(t)
	f.plain = parseAddrs("10.0.0.1")
	f.plug("mlx5_0", roce, nil, "10.0.0.1")
	mustListen(t, "[::]:80", ibv.ListenOptions{})
	assert.Equal(t, []string{"10.0.0.1"}, f.listening(80))
}

func TestPickedPortIsFreeOnTCPToo(t *testing.T) {
	f := newFakeCM(t)
	first := f.lastPort + 1
	f.plug("mlx5_0", roce, nil, "10.0.0.1")
	f.plug("siw0", iWARP, func(addr netip.AddrPort) syscall.Errno {
		if addr.Port() <= first {
			return syscall.EADDRINUSE
		}
		return 0
	}, "10.0.1.1")
	assert.Equal(t, []string{"10.0.0.1", "10.0.1.1"}, f.listening(mustListen(t, "[::]:0", ibv.ListenOptions{}).Addr().Port()))
	mustListen(t, "[::]:80", ibv.ListenOptions{})
	assert.Equal(t, []string{"10.0.0.1"}, f.listening(80))
}

func TestListenerTakesUpLaterDevices(t *testing.T) {
	f := newFakeCM(t)
	f.plug("mlx5_0", roce, nil, "10.0.0.1")
	mustListen(t, "[::]:80", ibv.ListenOptions{Path: avoidTCP})
	mustListen(t, "[::]:81", ibv.ListenOptions{})
	// The first could be met by the look that follows every Listen.
	f.plug("mlx5_1", roce, nil, "fd02::1")
	f.awaitListening(80, "10.0.0.1", "fd02::1")
	f.awaitListening(81, "10.0.0.1", "fd02::1")

	erdma := f.plug("erdma_0", iWARP, noIPv6, "10.0.1.1", "fd01::1")
	f.plug("mlx5_2", roce, nil, "fd03::1")
	f.awaitListening(80, "10.0.0.1", "fd02::1", "fd03::1")
	f.awaitListening(81, "10.0.0.1", "10.0.1.1", "fd02::1", "fd03::1")

	// A refusal is not for ever, though nothing tells of its end.
	f.change(func() { erdma.refuses = nil })
	f.awaitListening(81, "10.0.0.1", "10.0.1.1", "fd01::1", "fd02::1", "fd03::1")
}

func TestListenerBindsAgainAfterALoss(t *testing.T) {
	f := newFakeCM(t)
	a := f.plug("mlx5_0", roce, nil, "10.0.0.1")
	mustListen(t, "[::]:80", ibv.ListenOptions{})
	mustListen(t, "10.0.0.1:81", ibv.ListenOptions{})
	for _, loss := range []int32{abi.RDMA_CM_EVENT_ADDR_CHANGE, abi.RDMA_CM_EVENT_DEVICE_REMOVAL} {
		f.change(func() {
			for _, id := range f.ids {
				if id.listening {
					id.listening = false
					f.raise(id, loss)
				}
			}
		})
		f.awaitListening(80, "10.0.0.1")
		f.awaitListening(81, "10.0.0.1")
	}
	f.change(func() { assert.Equal(t, 6, a.listens) })
}

// A bond that keeps its MAC fails over with no event for the ids.
func TestPickedPortOutlastsTheOnlyDevice(t *testing.T) {
	f := newFakeCM(t)
	f.plug("rxe0", roce, nil, "10.0.0.1")
	port := mustListen(t, "[::]:0", ibv.ListenOptions{}).Addr().Port()
	f.awaitListening(port, "10.0.0.1")
	f.change(func() { f.plain, f.adapters = f.adapters[0].addrs, nil })
	require.NoError(t, os.Remove(thisHost.verbsClass+"/uverbs-rxe0"))
	f.awaitListening(port)
	f.plug("rxe0", roce, nil, "10.0.0.1")
	f.awaitListening(port, "10.0.0.1")
}

func TestListenerFollowsAnAddressToAnotherDevice(t *testing.T) {
	f := newFakeCM(t)
	from, to := f.plug("bnxt_re0", roce, nil, "10.0.0.1"), f.plug("bnxt_re1", roce, nil)
	replace(t, &readLinkAddrs, func() ([]linkAddr, error) { return []linkAddr{{netip.MustParseAddr("10.0.0.1"), 7}}, nil })
	listeners := []ibv.Listener{mustListen(t, "[::]:80", ibv.ListenOptions{}), mustListen(t, "10.0.0.1:81", ibv.ListenOptions{})}
	for range 2 {
		f.change(func() { from.addrs, to.addrs, to.listens = nil, from.addrs, 0 })
		for _, l := range listeners {
			signal(l.(*listener).changes) // as the bond's link notice does
		}
		require.Eventually(t, func() (both bool) {
			f.change(func() { both = to.listens == len(listeners) })
			return both
		}, hangGuard, time.Millisecond)
		assert.Equal(t, []string{"10.0.0.1"}, f.listening(80))
		assert.Equal(t, []string{"10.0.0.1"}, f.listening(81))
		from, to = to, from
	}
}

func TestForbiddenDeviceIsNotBound(t *testing.T) {
	f := newFakeCM(t)
	f.plug("ours", roce, nil, "10.0.0.1")
	f.plug("theirs", roce, nil, "10.0.1.1")
	f.plug("vlan-on-theirs", roce, nil, "10.0.2.1")
	f.plug("bond-of-both", roce, nil, "10.0.3.1")
	require.NoError(t, os.Remove(thisHost.verbsClass+"/uverbs-ours"))
	require.NoError(t, os.Remove(thisHost.verbsClass+"/uverbs-theirs"))
	for link, index := range map[string]string{
		"ours/device/net/eth0": "2", "ours/device/net/eth0/upper_bond0": "5",
		"theirs/device/net/eth1": "3", "theirs/device/net/eth1/upper_eth1.7": "4", "theirs/device/net/eth1/upper_bond0": "5",
	} {
		dir := thisHost.verbsClass + "/uverbs-" + link
		require.NoError(t, os.MkdirAll(dir, 0o700))
		require.NoError(t, os.WriteFile(dir+"/ifindex", []byte(index+"\n"), 0o600))
	}
	forbid(t, thisHost.nodes+"/uverbs-theirs")
	mustListen(t, "[::]:80", ibv.ListenOptions{})
	assert.Equal(t, []string{"10.0.0.1", "10.0.3.1"}, f.listening(80))
}

func TestManyPlainAddressesAreTriedSeldom(t *testing.T) {
	f := newFakeCM(t)
	f.plug("mlx5_0", roce, nil, "10.0.0.1")
	const plain = 10 * bindsPerInterval
	for ip := netip.MustParseAddr("172.16.0.1"); len(f.plain) < plain; ip = ip.Next() {
		f.plain = append(f.plain, ip)
	}
	replace(t, &rebindInterval, 20*time.Millisecond)
	start := time.Now()
	l := mustListen(t, "[::]:80", ibv.ListenOptions{})
	const paced = 2 // rounds after that of Listen and the one that follows it
	require.Eventually(t, func() (done bool) {
		signal(l.(*listener).changes)
		f.change(func() { done = f.binds >= (2+paced)*plain })
		return done
	}, hangGuard, time.Millisecond)
	// A slow machine only adds to this.
	assert.GreaterOrEqual(t, time.Since(start), paced*plain/bindsPerInterval*rebindInterval)
}

func TestAvoidTCPPortsLeavesIWARPAlone(t *testing.T) {
	f := newFakeCM(t)
	irdma := f.plug("irdma0", iWARP, nil, "10.0.0.1")
	dial := func(dst string, opts ibv.DialOptions) error {
		_, err := new(Provider).Resolve(t.Context(), netip.MustParseAddrPort(dst), opts)
		require.ErrorIs(t, err, ibv.ErrNoRoute)
		return err
	}
	for _, addr := range []string{"[::]:80", "127.0.0.1:80", "10.0.0.1:80"} {
		_, err := tryListen(t, addr, ibv.ListenOptions{Path: avoidTCP})
		require.ErrorIs(t, err, ibv.ErrTCPPorts)
		require.ErrorIs(t, err, ibv.ErrNoRoute)
	}
	own := netip.MustParseAddrPort("10.0.0.1:0")
	require.ErrorIs(t, dial("10.0.0.1:80", ibv.DialOptions{Path: avoidTCP}), ibv.ErrTCPPorts)
	require.ErrorIs(t, dial("10.0.0.1:80", ibv.DialOptions{Path: avoidTCP, Source: own}), ibv.ErrTCPPorts)

	// An adapter with no address yet is worth waiting for.
	mlx5 := f.plug("mlx5_0", roce, nil)
	mustListen(t, "[::]:80", ibv.ListenOptions{Path: avoidTCP})
	f.change(func() { mlx5.addrs = parseAddrs("10.0.1.1") })
	f.awaitListening(80, "10.0.1.1")
	require.NotErrorIs(t, dial("10.0.1.1:80", ibv.DialOptions{Path: avoidTCP}), ibv.ErrTCPPorts)
	f.change(func() {
		assert.Zero(t, irdma.listens+irdma.routes)
		assert.Equal(t, 1, mlx5.routes)
	})
	require.NotErrorIs(t, dial("10.0.0.1:80", ibv.DialOptions{}), ibv.ErrTCPPorts)
}

func TestKernelWithoutTheAckTimeoutOption(t *testing.T) {
	f := newFakeCM(t)
	f.plug("mlx5_0", roce, nil, "10.0.0.1")
	for errno, fatal := range map[syscall.Errno]bool{syscall.ENOSYS: false, syscall.EOPNOTSUPP: false, syscall.EINVAL: false, syscall.ENXIO: true} {
		f.change(func() { f.optionErrno = errno })
		l, err := tryListen(t, "10.0.0.1:0", ibv.ListenOptions{Path: ibv.Path{AckTimeout: time.Second}})
		require.Equal(t, fatal, err != nil, "%v: %v", errno, err)
		if err == nil {
			require.NoError(t, l.Close())
		}
	}
}

func TestNeighbourIsAskedAgainSoonAndForThreeSecondsInAll(t *testing.T) {
	f := newFakeCM(t)
	f.plug("mlx5_0", roce, nil, "10.0.0.1")
	f.silent = true
	_, err := new(Provider).Resolve(t.Context(), netip.MustParseAddrPort("10.0.0.2:80"), ibv.DialOptions{})
	require.ErrorIs(t, err, syscall.EHOSTUNREACH)
	var total time.Duration
	for _, wait := range f.neighbourWaits {
		total += wait
	}
	assert.Equal(t, 3*time.Second, total)
	assert.Equal(t, 20*time.Millisecond, f.neighbourWaits[0])
}

func TestNothingRunsAfterClose(t *testing.T) {
	newFakeCM(t).plug("mlx5_0", roce, nil, "10.0.0.1")
	before := goleak.IgnoreCurrent()
	require.NoError(t, mustListen(t, "[::]:0", ibv.ListenOptions{}).Close())
	goleak.VerifyNone(t, before)
}

func TestBubbleIsRefused(t *testing.T) {
	newFakeCM(t).plug("mlx5_0", roce, nil, "10.0.0.1")
	addr := netip.MustParseAddrPort("10.0.0.1:80")
	synctest.Test(t, func(t *testing.T) {
		p, err := New()
		require.NoError(t, err, "callers may keep this answer for the whole process")
		_, listenErr := p.Listen(addr, ibv.ListenOptions{})
		_, dialErr := p.Resolve(t.Context(), addr, ibv.DialOptions{})
		_, openErr := p.OpenDevice("")
		for _, err := range []error{listenErr, dialErr, openErr} {
			require.ErrorIs(t, err, ibv.ErrUnavailable)
			require.ErrorContains(t, err, "synctest")
		}
	})
	mustListen(t, addr.String(), ibv.ListenOptions{})
}
