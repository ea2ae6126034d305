package ibvtest

import (
	"errors"
	"net/netip"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

// A manualEnd is a manual QP and the address that its peer needs.
type manualEnd struct {
	end
	manual   ibv.ManualQP
	port     ibv.PortAttr
	gid      ibv.GID
	gidIndex int
}

// checkManual uses a managed connection only to find two ports that meet.
func checkManual(x *fixture) {
	client, server := x.connect()
	if opener, ok := x.rig.Client.(ibv.DeviceOpener); ok {
		checkOpener(x, opener, client.attr.Name)
	}
	a, b := newManualEnd(x, client), newManualEnd(x, server)
	early := b.offer(8)
	a.connectTo(b)
	b.connectTo(a)
	a.succeeds(a.send([]byte("manual")), ibv.OpSend)
	b.receives(early, []byte("manual"))
	transfer(&b.end, &a.end, pattern(5000, 1))
	checkQPAccess(x, a, b)
}

// checkQPAccess has a QP made for READ refuse a WRITE that its region allows.
func checkQPAccess(x *fixture, a, b *manualEnd) {
	if !a.attr.OneSided {
		return
	}
	region := b.region(targetSize, fullAccess&^ibv.AccessRemoteAtomic)
	copy(region.Bytes(), pattern(8, 1))
	assert.Equal(x.t, pattern(8, 1), a.read(region.Remote(), 8))
	write := operation(ibv.OpWrite, region.Remote(), a.holding(pattern(8, 2)))
	a.fails(a.start(write), ibv.StatusRemoteInvalidRequest, ibv.StatusRemoteAccess)
	assert.Equal(x.t, pattern(8, 1), unpadded(region.Bytes()))
}

// checkCapabilities has the attributes and the optional interfaces agree, so
// that no case is skipped for a lack that the device does not admit.
func checkCapabilities(x *fixture) {
	t := x.t
	client, _ := x.connect()
	checkDevice(client)
	attr := client.attr
	_, oneSided := client.qp.(ibv.OneSidedQP)
	assert.Equal(t, attr.OneSided, oneSided, "DeviceAttr.OneSided against the QP's methods")
	assert.Equal(t, attr.OneSided, attr.MaxInitiatorDepth > 0, "DeviceAttr.OneSided against MaxInitiatorDepth")
	assert.Equal(t, attr.OneSided, attr.MaxReadSGE > 0, "DeviceAttr.OneSided against MaxReadSGE")
	if attr.MaxSRQDepth == 0 {
		_, err := client.pd.CreateSRQ(ibv.SRQConfig{Depth: 1})
		assert.Error(t, err)
	}

	port, err := client.dev.QueryPort(client.endpoint.Port())
	require.NoError(t, err)
	tables, ok := client.dev.(ibv.PortTables)
	require.Equal(t, port.GIDs > 0, ok, "PortAttr.GIDs against the device's methods")
	if ok {
		_, err = tables.QueryGID(client.endpoint.Port(), port.GIDs)
		assert.Error(t, err)
		_, err = tables.QueryPKey(client.endpoint.Port(), port.PKeys)
		assert.Error(t, err)
	}
	if q, ok := client.qp.(ibv.QueryableQP); ok {
		now, err := q.Query()
		require.NoError(t, err)
		assert.Equal(t, ibv.StateReadyToSend, now.State)
	}
}

// checkLocalAddrs has the list agree with where connections run.
func checkLocalAddrs(x *fixture) {
	t := x.t
	lister, ok := x.rig.Server.(ibv.AddressLister)
	x.needs(ok, "list of addresses")
	list := func(path ibv.Path) []ibv.PortAddr {
		addrs, err := lister.LocalAddrs(path)
		require.NoError(t, err)
		return addrs
	}
	_, server := x.connect()
	all := list(ibv.Path{})
	if ip := server.endpoint.LocalAddr().Addr(); ip.IsGlobalUnicast() {
		assert.Contains(t, all, ibv.PortAddr{Addr: ip, Device: server.attr.Name, Port: server.endpoint.Port()})
	}
	assert.Empty(t, list(ibv.Path{Device: "no-such-device"}))
	assert.Empty(t, list(ibv.Path{Device: server.attr.Name, Port: server.attr.Ports + 1}))

	withoutTCPPorts := list(ibv.Path{AvoidTCPPorts: true})
	for _, own := range all {
		assert.True(t, own.Addr.IsGlobalUnicast() && !own.Addr.Is4In6(), "%v is listed", own.Addr)
		onPort := list(ibv.Path{Device: own.Device, Port: own.Port})
		assert.Contains(t, onPort, own)
		for _, other := range onPort {
			assert.Equal(t, ibv.PortAddr{Addr: other.Addr, Device: own.Device, Port: own.Port}, other)
		}

		source, self := ibv.DialOptions{Source: netip.AddrPortFrom(own.Addr, 0)}, netip.AddrPortFrom(own.Addr, 1)
		e, err := x.rig.Server.Resolve(x.ctx, self, source)
		require.NoError(t, err)
		assert.Equal(t, own, ibv.PortAddr{Addr: e.LocalAddr().Addr(), Device: e.Device().Attr().Name, Port: e.Port()})
		require.NoError(t, e.Close())

		source.Path.AvoidTCPPorts = true
		if e, err = x.rig.Server.Resolve(x.ctx, self, source); err == nil {
			require.NoError(t, e.Close())
			assert.Contains(t, withoutTCPPorts, own)
		} else {
			require.ErrorIs(t, err, ibv.ErrTCPPorts)
			assert.NotContains(t, withoutTCPPorts, own)
		}
	}
}

func checkOpener(x *fixture, opener ibv.DeviceOpener, name string) {
	names, err := opener.DeviceNames()
	require.NoError(x.t, err)
	require.Contains(x.t, names, name)
	for ask, want := range map[string]string{name: name, "": names[0]} {
		dev, err := opener.OpenDevice(ask)
		require.NoError(x.t, err)
		assert.Equal(x.t, want, dev.Attr().Name)
		dev.Release()
	}
	_, err = opener.OpenDevice("no-such-device")
	require.Error(x.t, err)
}

func newManualEnd(x *fixture, e *end) *manualEnd {
	tables, ok := e.dev.(ibv.PortTables)
	x.needs(ok, "address tables")
	m, num := &manualEnd{}, e.endpoint.Port()
	var err error
	m.port, err = e.dev.QueryPort(num)
	require.NoError(x.t, err)
	// Take the GID that is the connection's own address, or else the first.
	own := ibv.GID(e.endpoint.LocalAddr().Addr().As16())
	for i := 0; i < m.port.GIDs && m.gid != own; i++ {
		gid, err := tables.QueryGID(num, i)
		require.NoError(x.t, err)
		if gid == own || m.gid == (ibv.GID{}) {
			m.gid, m.gidIndex = gid, i
		}
	}
	require.NotZero(x.t, m.gid)
	if m.port.PKeys > 0 {
		key, err := tables.QueryPKey(num, 0)
		require.NoError(x.t, err)
		assert.NotZero(x.t, key)
	}

	pd, ok := e.pd.(ibv.ManualPD)
	x.needs(ok, "manual QPs")
	m.manual, err = pd.CreateQP(e.qpConfig())
	x.needs(!errors.Is(err, errors.ErrUnsupported), "manual QPs")
	require.NoError(x.t, err)
	e.qps = append(e.qps, m.manual)
	m.end = end{side: e.side, qp: m.manual}
	m.expectState(ibv.StateReset)
	require.Error(x.t, m.manual.ReadyToSend(ibv.SendAttr{}))
	require.NoError(x.t, m.manual.Init(ibv.InitAttr{Port: num, Access: ibv.AccessRemoteRead}))
	m.expectState(ibv.StateInit)
	return m
}

func (m *manualEnd) expectState(want ibv.QPState) ibv.QPAttr {
	attr, err := m.manual.Query()
	require.NoError(m.t, err)
	require.Equal(m.t, want, attr.State)
	return attr
}

func (m *manualEnd) connectTo(peer *manualEnd) {
	const psn, mtu = 0xfffffe, 512 // the sequence wraps within a few packets
	receive := ibv.ReceiveAttr{LID: peer.port.LID, QP: peer.qp.Num(), PSN: psn, MTU: mtu, ResponderDepth: 1, RNRDelay: time.Millisecond}
	if m.port.LinkLayer != ibv.LinkInfiniBand {
		receive.GID, receive.GIDIndex = peer.gid, m.gidIndex
	}
	require.NoError(m.t, m.manual.ReadyToReceive(receive))
	m.expectState(ibv.StateReadyToReceive)
	require.NoError(m.t, m.manual.ReadyToSend(ibv.SendAttr{
		PSN: psn, AckTimeout: time.Second, Retry: 6, RNRRetry: ibv.EndlessRNRRetry, InitiatorDepth: 1,
	}))
	assert.Equal(m.t, ibv.QPAttr{State: ibv.StateReadyToSend, MTU: mtu, PeerQP: peer.qp.Num()}, m.expectState(ibv.StateReadyToSend))
}

func checkResize(x *fixture) {
	client, server := x.connect()
	cq, ok := server.cq.(ibv.ResizableCQ)
	x.needs(ok, "CQ resize")
	receives := burst(client, server, suiteDepth)
	if !client.attr.CompletesEarly { // so the receives are in the CQ
		require.Error(x.t, cq.Resize(1))
	}
	err := cq.Resize(4 * suiteEntries)
	x.needs(!errors.Is(err, errors.ErrUnsupported), "CQ resize")
	require.NoError(x.t, err)
	server.receivesBurst(receives)
	require.NoError(x.t, cq.Resize(2*suiteDepth))
	server.receivesBurst(burst(client, server, suiteDepth))
}
