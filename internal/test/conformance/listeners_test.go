//go:build linux

package conformance

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"reflect"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

func dialWritesBeforeAccept(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	client := patient(n.Connect(t, ln))
	send(t, client, "early")
	require.NoError(t, client.Close())
	expectAll(t, testbed.Accept(t, ln), []byte("early"))
}

func backlogIsBounded(t *testing.T, n *testbed.Network) {
	const backlog = 4
	ln, err := n.ListenBacklog(n.AnyPort(), backlog)
	require.NoError(t, err)
	defer ln.Close()
	var waiting []net.Conn
	for range backlog {
		waiting = append(waiting, n.Connect(t, ln))
	}
	_, err = n.Dial(t.Context(), ln.Addr().String())
	requireOpError(t, err, "dial", syscall.ECONNREFUSED)

	for _, client := range waiting {
		send(t, client, "queued")
	}
	for range waiting {
		expect(t, testbed.Accept(t, ln), "queued")
	}
	exchange(t, n.Connect(t, ln), testbed.Accept(t, ln))
}

func badHandshakesStayOutOfAccept(t *testing.T, n *testbed.Network) {
	request := genuineRequest(t, n)
	ln := n.Listener(t)
	addr := addrPort(t, ln.Addr())
	bare := bareDialer{t, n.ClientProvider, map[ibv.Device]bareQueues{}}

	_, err := bare.connect(addr, []byte("not this protocol at all"))
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	// These two are admitted, and never send the opening message.
	_, err = bare.connect(addr, request)
	require.NoError(t, err)
	quitter, err := bare.connect(addr, request)
	require.NoError(t, err)
	require.NoError(t, quitter.Disconnect())

	client, server := n.Connect(t, ln), testbed.Accept(t, ln)
	require.Equal(t, addrPort(t, client.LocalAddr()), addrPort(t, server.RemoteAddr()))
	exchange(t, client, server)
	block(t, func() error { _, err := ln.Accept(); return err })
}

// genuineRequest records the private data of a real dial.
func genuineRequest(t *testing.T, n *testbed.Network) []byte {
	ln, err := n.ServerProvider.Listen(netip.AddrPortFrom(n.Host, 0), ibv.ListenOptions{})
	require.NoError(t, err)
	defer ln.Close()
	dialed := testbed.Go(func() error { _, err := n.Dial(t.Context(), ln.Addr().String()); return err })
	endpoint, err := ln.Accept()
	require.NoError(t, err)
	defer endpoint.Close()
	request := bytes.Clone(endpoint.PrivateData())
	require.NoError(t, endpoint.Reject(nil))
	requireOpError(t, testbed.Await(t, dialed), "dial", syscall.ECONNREFUSED)
	return request
}

// A bareDialer makes verbs connections that last until the test ends.
type bareDialer struct {
	t        *testing.T
	provider ibv.Provider
	// queues are shared by a device's connections: shm has one CQ and one SRQ.
	queues map[ibv.Device]bareQueues
}

type bareQueues struct {
	pd  ibv.PD
	cfg ibv.QPConfig
}

func (d bareDialer) connect(addr netip.AddrPort, request []byte) (ibv.Endpoint, error) {
	endpoint, err := d.provider.Resolve(d.t.Context(), addr, ibv.DialOptions{})
	d.closeLater(endpoint, err)
	queues := d.queuesOf(endpoint.Device())
	d.closeLater(endpoint.CreateQP(queues.pd, queues.cfg))
	_, err = endpoint.Connect(d.t.Context(), ibv.ConnParams{PrivateData: request, Retry: 6})
	return endpoint, err
}

func (d bareDialer) queuesOf(device ibv.Device) bareQueues {
	if known, ok := d.queues[device]; ok {
		return known
	}
	pd, err := device.AllocPD()
	d.closeLater(pd, err)
	cq, err := device.CreateCQ(ibv.CQConfig{Entries: 64})
	d.closeLater(cq, err)
	cfg := ibv.QPConfig{CQ: cq, SendDepth: 4, RecvDepth: 4, MaxSGE: 1}
	if device.Attr().MaxSRQDepth > 0 {
		cfg.SRQ, err = pd.CreateSRQ(ibv.SRQConfig{Depth: 4})
		d.closeLater(cfg.SRQ, err)
	}
	d.queues[device] = bareQueues{pd, cfg}
	return d.queues[device]
}

func (d bareDialer) closeLater(object io.Closer, err error) {
	require.NoError(d.t, err)
	d.t.Cleanup(func() { assert.NoError(d.t, object.Close()) })
}

func abandonedDialsStayOutOfAccept(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	// Double the patience until a dial gets through, to give up at every step.
	var client net.Conn
	for patience := 5 * time.Microsecond; client == nil; patience *= 2 {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		var err error
		client, err = n.Dial(ctx, ln.Addr().String())
		cancel()
		if err != nil {
			requireOpError(t, err, "dial", context.DeadlineExceeded, os.ErrDeadlineExceeded)
			assert.True(t, os.IsTimeout(err))
		}
	}
	defer client.Close()
	send(t, client, "x")
	// A dial that gave up at the last moment may be accepted, and has no bytes.
	for {
		if server := testbed.Accept(t, ln); readByte(server) == nil {
			exchange(t, client, server)
			return
		}
	}
}

func addressesMirrorEachOther(t *testing.T, n *testbed.Network) {
	ln := n.Listener(t)
	bound := addrPort(t, ln.Addr())
	assert.Equal(t, n.Host, bound.Addr())
	assert.NotZero(t, bound.Port())
	assert.NotEqual(t, bound, addrPort(t, n.Listener(t).Addr()))

	client, server := n.Connect(t, ln), testbed.Accept(t, ln)
	source := addrPort(t, client.LocalAddr())
	assert.NotZero(t, source.Port())
	assert.False(t, source.Addr().IsUnspecified())
	check := func() {
		assert.Equal(t, bound, addrPort(t, ln.Addr()))
		assert.Equal(t, bound, addrPort(t, client.RemoteAddr()))
		assert.Equal(t, bound, addrPort(t, server.LocalAddr()))
		assert.Equal(t, source, addrPort(t, client.LocalAddr()))
		assert.Equal(t, source, addrPort(t, server.RemoteAddr()))
	}
	check()
	require.NoError(t, errors.Join(client.Close(), server.Close(), ln.Close()))
	check()
}

func wildcardServesBothFamilies(t *testing.T, n *testbed.Network) {
	hosts := []netip.Addr{n.Host}
	switch {
	case n.Is(testbed.Adapter):
		hosts = testbed.AdapterHosts()
	case n.Is(testbed.Simulated) && !n.Is(testbed.Anchored): // real TCP must stay on loopback
		hosts = append(hosts, testbed.SimulatedServer6)
	case nettest.SupportsIPv6():
		hosts = append(hosts, netip.IPv6Loopback())
	}
	ln, err := n.Listen("[::]:0")
	require.NoError(t, err)
	defer ln.Close()
	for _, host := range hosts {
		target := netip.AddrPortFrom(host, addrPort(t, ln.Addr()).Port())
		client, err := n.Dial(t.Context(), target.String())
		require.NoError(t, err)
		t.Cleanup(func() { _ = client.Close() })
		server := testbed.Accept(t, ln)
		assert.Equal(t, target, addrPort(t, server.LocalAddr()))
		assert.Equal(t, addrPort(t, client.LocalAddr()), addrPort(t, server.RemoteAddr()))
		exchange(t, client, server)
	}
}

func noWayPastTheConn(t *testing.T, n *testbed.Network) {
	client, server := n.Pair(t)
	for _, conn := range []net.Conn{client, server} {
		assert.False(t, reflect.ValueOf(conn).MethodByName("NetConn").IsValid(), "%T has NetConn", conn)
		_, hasDescriptor := conn.(syscall.Conn)
		assert.Equal(t, n.Is(testbed.Anchored), hasDescriptor, "%T", conn)
	}
}
