//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/ibv/internal/ipaddr"
)

const hangGuard = time.Minute

// A lab is the device that RNET_TEST_RDMA promises.
type lab struct {
	*Provider
	t   *testing.T
	ctx context.Context
	ips []netip.Addr
}

func newLab(t *testing.T) *lab {
	promised := os.Getenv("RNET_TEST_RDMA")
	if promised == "" {
		t.Skip("RNET_TEST_RDMA is not set")
	}
	p, err := New()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), hangGuard)
	t.Cleanup(cancel)
	l := &lab{Provider: p, t: t, ctx: ctx}
	for ip := range strings.SplitSeq(promised, ",") {
		l.ips = append(l.ips, netip.MustParseAddr(ip))
	}
	return l
}

func (l *lab) ip6() netip.Addr {
	if len(l.ips) < 2 {
		l.t.Skip("RNET_TEST_RDMA names no IPv6 address")
	}
	return l.ips[1]
}

func (l *lab) listen(ip netip.Addr, opts ibv.ListenOptions) ibv.Listener {
	listener, err := l.Listen(netip.AddrPortFrom(ip, 0), opts)
	require.NoError(l.t, err)
	context.AfterFunc(l.ctx, func() { _ = listener.Close() })
	l.t.Cleanup(func() { assert.NoError(l.t, listener.Close()) })
	return listener
}

// An end is an endpoint with all that it needs to connect.
type end struct {
	ibv.Endpoint
	pd      ibv.PD
	cq      ibv.CQ
	qp      ibv.QP
	params  ibv.ConnParams
	events  chan ibv.EventType
	release func()
}

// equip fails only as CreateQP does when the peer has withdrawn.
func (l *lab) equip(endpoint ibv.Endpoint) (*end, error) {
	pd, err := endpoint.Device().AllocPD()
	require.NoError(l.t, err)
	cq, err := endpoint.Device().CreateCQ(ibv.CQConfig{Entries: 8})
	require.NoError(l.t, err)
	qp, err := endpoint.CreateQP(pd, ibv.QPConfig{CQ: cq, SendDepth: 2, RecvDepth: 2, MaxSGE: 2, Inline: 1 << 20})
	e := &end{Endpoint: endpoint, pd: pd, cq: cq, qp: qp, events: make(chan ibv.EventType, 16)}
	e.params = ibv.ConnParams{Retry: 6, OnEvent: func(event ibv.Event) { e.events <- event.Type }}
	e.release = sync.OnceFunc(func() {
		if qp != nil {
			assert.NoError(l.t, qp.Close())
		}
		assert.NoError(l.t, errors.Join(cq.Close(), pd.Close(), endpoint.Close()))
	})
	l.t.Cleanup(e.release)
	return e, err
}

func (l *lab) dial(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (*end, <-chan error) {
	endpoint, err := l.Resolve(l.ctx, dst, opts)
	require.NoError(l.t, err)
	e, err := l.equip(endpoint)
	require.NoError(l.t, err)
	result := make(chan error, 1)
	go func() {
		_, err := e.Connect(ctx, e.params)
		result <- err
	}()
	return e, result
}

func (l *lab) connect(listener ibv.Listener, ip netip.Addr, opts ibv.DialOptions) (client, server *end) {
	client, result := l.dial(l.ctx, withIP(listener.Addr(), ip), opts)
	request, err := listener.Accept()
	require.NoError(l.t, err)
	server, err = l.equip(request)
	require.NoError(l.t, err)
	require.NoError(l.t, server.Accept(server.params))
	require.NoError(l.t, <-result)
	return client, server
}

func (l *lab) hear(e *end, want ibv.EventType) {
	for {
		select {
		case got := <-e.events:
			if got == want {
				return
			}
		case <-l.ctx.Done():
			l.t.Fatalf("no event %q", want)
		}
	}
}

func assertMirrored(t *testing.T, client, server *end, ip netip.Addr) {
	assert.Equal(t, ip, client.RemoteAddr().Addr())
	assert.Equal(t, client.RemoteAddr(), server.LocalAddr())
	assert.Equal(t, client.LocalAddr(), server.RemoteAddr())
}

func TestDeviceSuite(t *testing.T) {
	l := newLab(t)
	ibvtest.RunSuite(t, func(*testing.T) ibvtest.Rig {
		return ibvtest.Rig{Client: l.Provider, Server: l.Provider, Addr: l.ips[0]}
	})
}

func TestDeviceLoopback(t *testing.T) {
	l := newLab(t)
	for _, own := range l.ips {
		loopback := ipaddr.LoopbackLike(own)
		listener := l.listen(loopback, ibv.ListenOptions{})
		assert.Equal(t, loopback, listener.Addr().Addr())
		for _, target := range []netip.Addr{loopback, ipaddr.WildcardLike(own)} {
			client, server := l.connect(listener, target, ibv.DialOptions{})
			assertMirrored(t, client, server, loopback)
			assert.Equal(t, loopback, client.LocalAddr().Addr())
		}
	}
}

func TestDeviceDualStack(t *testing.T) {
	l := newLab(t)
	both := l.listen(netip.IPv6Unspecified(), ibv.ListenOptions{})
	for _, ip := range []netip.Addr{l.ips[0], l.ip6()} {
		client, server := l.connect(both, ip, ibv.DialOptions{})
		assertMirrored(t, client, server, ip)
	}
	only6 := l.listen(netip.IPv6Unspecified(), ibv.ListenOptions{IPv6Only: true})
	_, result := l.dial(l.ctx, withIP(only6.Addr(), l.ips[0]), ibv.DialOptions{})
	require.ErrorIs(t, <-result, syscall.ECONNREFUSED)
}

func TestDeviceBindErrors(t *testing.T) {
	l := newLab(t)
	own := l.ips[0]
	kinds := []netip.Addr{own, ipaddr.WildcardLike(own), netip.IPv6Unspecified()}
	for _, first := range kinds {
		held := l.listen(first, ibv.ListenOptions{})
		for _, second := range kinds {
			_, err := l.Listen(withIP(held.Addr(), second), ibv.ListenOptions{})
			require.ErrorIs(t, err, syscall.EADDRINUSE, "%v, then %v", first, second)
		}
	}
	_, err := l.Listen(netip.MustParseAddrPort("192.0.2.99:0"), ibv.ListenOptions{})
	require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
}

func TestDevicePath(t *testing.T) {
	l := newLab(t)
	own, elsewhere := l.ips[0], ibv.Path{Device: "absent0"}
	listener := l.listen(own, ibv.ListenOptions{Path: ibv.Path{TrafficClass: 32, AckTimeout: time.Second}})
	_, err := l.Resolve(l.ctx, listener.Addr(), ibv.DialOptions{Path: elsewhere})
	require.ErrorIs(t, err, ibv.ErrNoRoute)

	first, _ := l.connect(listener, own, ibv.DialOptions{Source: netip.AddrPortFrom(own, 0)})
	assert.Equal(t, own, first.LocalAddr().Addr())
	path := ibv.Path{Device: first.Device().Attr().Name, Port: first.Port(), TrafficClass: 32, AckTimeout: time.Second}
	client, server := l.connect(listener, own, ibv.DialOptions{Path: path})
	assertMirrored(t, client, server, own)
	_, err = l.Resolve(l.ctx, listener.Addr(), ibv.DialOptions{Source: first.LocalAddr()})
	require.ErrorIs(t, err, syscall.EADDRINUSE)

	picky := l.listen(ipaddr.WildcardLike(own), ibv.ListenOptions{Path: elsewhere})
	_, result := l.dial(l.ctx, withIP(picky.Addr(), own), ibv.DialOptions{})
	require.ErrorIs(t, <-result, syscall.ECONNREFUSED)
}

func TestDeviceInlineListArrivesWhole(t *testing.T) {
	l := newLab(t)
	client, server := l.connect(l.listen(l.ips[0], ibv.ListenOptions{}), l.ips[0], ibv.DialOptions{})
	if !client.Device().Attr().Emulated && client.qp.MaxInline() == 0 {
		t.Skip("the device has no inline room")
	}
	region, err := server.pd.AllocMR(64, ibv.AccessLocalWrite)
	require.NoError(t, err)
	defer func() { assert.NoError(t, region.Close()) }()
	_, err = server.qp.PostRecv([]ibv.RecvRequest{{SGE: ibv.SGE{Buf: region.Bytes(), Key: region.LocalKey()}}})
	require.NoError(t, err)
	_, err = client.qp.PostSend([]ibv.SendRequest{{Flags: ibv.SendInline, List: []ibv.SGE{{Buf: []byte("head")}, {Buf: []byte("tail")}}}})
	require.NoError(t, err)
	var done [1]ibv.Completion
	_, err = ibv.WaitCompletions(l.ctx, server.cq, done[:])
	require.NoError(t, errors.Join(err, done[0].Err()))
	assert.Equal(t, "headtail", string(region.Bytes()[:done[0].Len]))
}

func TestDeviceLeavesNoGoroutine(t *testing.T) {
	l := newLab(t)
	before := goleak.IgnoreCurrent()
	listener := l.listen(netip.IPv6Unspecified(), ibv.ListenOptions{})
	client, server := l.connect(listener, l.ips[0], ibv.DialOptions{})
	client.release()
	server.release()
	require.NoError(t, listener.Close())
	goleak.VerifyNone(t, before)
}

func TestDeviceBacklogFreesUp(t *testing.T) {
	l := newLab(t)
	listener := l.listen(l.ips[0], ibv.ListenOptions{Backlog: 1})
	for range 3 {
		l.connect(listener, l.ips[0], ibv.DialOptions{})
	}
}

func TestDeviceCancelRacesAnswer(t *testing.T) {
	l := newLab(t)
	listener := l.listen(l.ips[0], ibv.ListenOptions{})
	ended, cancel := context.WithCancel(l.ctx)
	cancel()
	_, err := l.Resolve(ended, listener.Addr(), ibv.DialOptions{})
	require.ErrorIs(t, err, context.Canceled)

	for round := range 6 {
		ctx, cancel := context.WithCancel(l.ctx)
		client, result := l.dial(ctx, listener.Addr(), ibv.DialOptions{})
		request, err := listener.Accept()
		require.NoError(t, err)
		server, err := l.equip(request)
		require.NoError(t, err)
		var withdrawal sync.WaitGroup
		withdraw := func() {
			cancel()
			if err := <-result; err != nil {
				assert.ErrorIs(t, err, context.Canceled)
			}
			client.release()
		}
		if round%2 == 0 {
			withdrawal.Go(withdraw)
		}
		if err := server.Accept(server.params); err != nil {
			require.ErrorIs(t, err, syscall.ECONNRESET)
		}
		if round%2 == 1 {
			withdraw()
		}
		withdrawal.Wait()
		server.release()
	}
}
