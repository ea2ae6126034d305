package ibvtest

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

var avoid = ibv.Path{AvoidTCPPorts: true}

// reach succeeds if a request to dst comes out of the fixture's listener.
func (x *fixture) reach(dst netip.AddrPort, path ibv.Path) error {
	e, err := x.rig.Client.Resolve(x.ctx, dst, ibv.DialOptions{Path: path})
	if err != nil {
		return err
	}
	defer x.client.close()
	l := x.listener
	x.dials.Go(func() {
		if request, err := l.Accept(); err == nil {
			assert.NoError(x.t, request.Reject([]byte("heard")))
			assert.NoError(x.t, request.Close())
		}
	})
	x.t.Cleanup(func() { _ = l.Close() })
	_, err = x.client.adopt(e).endpoint.Connect(x.ctx, x.params)
	if rejection, ok := err.(*ibv.RejectError); ok && len(unpadded(rejection.PrivateData)) > 0 { //nolint:errorlint // It is not wrapped.
		return nil
	}
	return err
}

func TestAvoidTCPPortsOnIWARPAlone(t *testing.T) {
	inLab(t, Config{IWARP: true}, func(l *lab) {
		for _, ip := range []netip.Addr{serverAddr, netip.IPv6Unspecified(), netip.IPv6Loopback()} {
			_, err := l.serverHost.Listen(netip.AddrPortFrom(ip, 80), ibv.ListenOptions{Path: avoid})
			require.ErrorIs(l.t, err, ibv.ErrTCPPorts)
			_, err = l.clientHost.Resolve(l.ctx, netip.AddrPortFrom(ip, 80), ibv.DialOptions{Path: avoid})
			require.ErrorIs(l.t, err, ibv.ErrTCPPorts)
			require.ErrorIs(l.t, err, ibv.ErrNoRoute)
		}
		assert.Zero(l.t, l.serverHost.Counters().TCPListens+l.clientHost.Counters().TCPDials)
		l.connect()
		assert.EqualValues(l.t, 1, l.serverHost.Counters().TCPListens)
		assert.EqualValues(l.t, 1, l.clientHost.Counters().TCPDials)
	})
}

func TestIWARPCollidesWithATCPServer(t *testing.T) {
	inLab(t, Config{IWARP: true}, func(l *lab) {
		addr := netip.AddrPortFrom(serverAddr, 80)
		l.listen(ibv.ListenOptions{})
		release := l.serverHost.HoldTCPPort(addr.Port())
		_, err := l.serverHost.Listen(addr, ibv.ListenOptions{})
		require.ErrorIs(l.t, err, syscall.EADDRINUSE)
		require.Error(l.t, l.reach(addr, ibv.Path{}))
		l.claim("plain TCP server")
		release()
		again, err := l.serverHost.Listen(addr, ibv.ListenOptions{})
		require.NoError(l.t, err)
		require.NoError(l.t, again.Close())
	})
}

func TestOtherAdaptersServeBesideIWARP(t *testing.T) {
	iWARP := netip.MustParseAddr("10.1.0.1")
	for _, path := range []ibv.Path{avoid, {}} {
		h := NewFabric(t, Config{IWARPNet: netip.PrefixFrom(iWARP, 16)}).Host(iWARP, serverAddr)
		h.HoldTCPPort(80)
		x := newFixture(t, Rig{Client: h, Server: h})
		var err error
		x.listener, err = h.Listen(netip.AddrPortFrom(netip.IPv6Unspecified(), 80), ibv.ListenOptions{Path: path})
		require.NoError(t, err)
		require.NoError(t, x.reach(netip.AddrPortFrom(serverAddr, 80), avoid))
		require.NoError(t, x.reach(netip.MustParseAddrPort("127.0.0.1:80"), avoid))
		require.ErrorIs(t, x.reach(netip.AddrPortFrom(iWARP, 80), avoid), ibv.ErrTCPPorts)
		assert.Zero(t, h.Counters().TCPListens+h.Counters().TCPDials)
	}
}
