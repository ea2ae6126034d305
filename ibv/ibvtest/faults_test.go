package ibvtest

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

// useDevice makes a row of fallible calls, and closes what it got.
func useDevice(h *Host) (err error) {
	closing := func(object interface{ Close() error }) { err = errors.Join(err, object.Close()) }
	dev, err := h.OpenDevice("")
	if err != nil {
		return err
	}
	defer dev.Release()
	pd, err := dev.AllocPD()
	if err != nil {
		return err
	}
	defer closing(pd)
	mr, err := pd.AllocMR(1, 0)
	if err != nil {
		return err
	}
	defer closing(mr)
	cq, err := dev.CreateCQ(ibv.CQConfig{Entries: 1})
	if err != nil {
		return err
	}
	defer closing(cq)
	for range 2 {
		if _, err = cq.Poll(nil); err != nil {
			return err
		}
	}
	return cq.Arm()
}

func TestFailEachCall(t *testing.T) {
	h := NewFabric(t, Config{}).Host(clientAddr)
	require.NoError(t, useDevice(h))
	calls := int(h.Counters().Calls)
	require.Equal(t, 10, calls)
	for n := 1; n <= calls; n++ {
		h.FailCall(n)
		require.ErrorIs(t, useDevice(h), syscall.EIO, "call %d", n)
		require.Zero(t, h.Counters().PinnedBytes)
	}
	h.FailCall(calls + 1)
	require.NoError(t, useDevice(h))
}

func TestPause(t *testing.T) {
	inLab(t, Config{}, func(l *lab) {
		client, server := l.connect()
		r := server.offer(8)
		require.NoError(l.t, server.cq.Arm())
		ended := waiting(server.cq)
		l.serverHost.Pause()
		client.succeeds(client.send([]byte("acked")), ibv.OpSend)
		require.NoError(l.t, client.endpoint.Disconnect())
		assert.False(l.t, ended())
		assert.Empty(l.t, server.events)
		l.serverHost.Resume()
		assert.True(l.t, ended())
		l.hear(server.events, ibv.EventDisconnected)
		server.receives(r, []byte("acked"))
	})
}

func TestVanish(t *testing.T) {
	inLab(t, Config{RetryTimeout: 5 * time.Second}, func(l *lab) {
		client, _ := l.connect()
		result := l.dial(l.ctx, l.resolve(), nil)
		synctest.Wait()
		l.serverHost.Vanish()
		start := time.Now()
		client.fails(client.post(ibv.OpProbe, 0), ibv.StatusRetryExceeded)
		assert.Equal(l.t, 5*time.Second, time.Since(start))
		require.ErrorIs(l.t, await(l.fixture, result, "Connect").err, syscall.EHOSTUNREACH)
		l.server.close()
		time.Sleep(10 * time.Second)
		assert.Empty(l.t, client.events)
		_, err := l.clientHost.Resolve(l.ctx, l.listener.Addr(), ibv.DialOptions{})
		require.ErrorIs(l.t, err, ibv.ErrNoRoute)
	})
}

func TestPortOutage(t *testing.T) {
	inLab(t, Config{MaxDelay: time.Millisecond, RetryTimeout: 5 * time.Second}, func(l *lab) {
		client, server := l.connect()
		events := newEventLog()
		defer client.dev.Subscribe(events.record)()
		l.clientHost.Inject(clientAddr, ibv.EventPortDown)
		l.hear(events, ibv.EventPortDown)
		port, err := client.dev.QueryPort(1)
		require.NoError(l.t, err)
		assert.False(l.t, port.Active)
		r := server.offer(8)
		client.send([]byte("held"))
		settle()
		server.expectNothing()
		l.clientHost.Inject(clientAddr, ibv.EventPortUp)
		l.hear(events, ibv.EventPortUp)
		server.receives(r, []byte("held"))

		l.clientHost.Inject(clientAddr, ibv.EventPortDown)
		client.fails(client.send([]byte("lost")), ibv.StatusRetryExceeded)
	})
}

func TestDeviceLossAndReturn(t *testing.T) {
	for _, fault := range []ibv.EventType{ibv.EventDeviceFatal, ibv.EventDeviceRemoved} {
		inLab(t, Config{}, func(l *lab) {
			client, server := l.connect()
			old, events, r := server.dev, newEventLog(), server.offer(8)
			cancel := old.Subscribe(events.record)
			queued := l.dial(l.ctx, l.resolve(), nil)
			synctest.Wait()
			l.serverHost.Inject(serverAddr, fault)
			l.hear(events, fault)
			if fault == ibv.EventDeviceFatal {
				server.fails(r.ID, ibv.StatusFlushed)
			} else {
				l.hear(server.events, fault)
				server.expectNothing()
			}
			require.ErrorIs(l.t, server.cq.Arm(), syscall.EIO)
			client.fails(client.send([]byte("x")), ibv.StatusRetryExceeded)
			require.Error(l.t, await(l.fixture, queued, "Connect").err)
			_, err := l.serverHost.Listen(netip.AddrPortFrom(serverAddr, 0), ibv.ListenOptions{})
			require.ErrorIs(l.t, err, syscall.EADDRNOTAVAIL)
			cancel()
			l.server.close()

			l.serverHost.RestoreDevice(serverAddr)
			client, server = l.connect()
			assert.NotSame(l.t, old, server.dev)
			transfer(client, server, []byte("back"))
		})
	}
}

func TestAddrChange(t *testing.T) {
	inLab(t, Config{}, func(l *lab) {
		client, server := l.connect()
		l.clientHost.Inject(clientAddr, ibv.EventAddrChange)
		l.hear(client.events, ibv.EventAddrChange)
		transfer(client, server, []byte("goes on"))
	})
}

func TestFailQPSparesOthers(t *testing.T) {
	inLab(t, Config{}, func(l *lab) {
		spared, server := l.connect()
		client, _ := l.connect()
		local, remote := client.endpoint.LocalAddr(), client.endpoint.RemoteAddr()
		r := client.offer(8)
		assert.False(l.t, l.serverHost.FailQP(local, remote))
		assert.True(l.t, l.clientHost.FailQP(local, remote))
		client.fails(r.ID, ibv.StatusFlushed)
		transfer(spared, server, []byte("fine"))
	})
}

func TestQueueErrors(t *testing.T) {
	for fault, want := range map[ibv.EventType][]ibv.EventType{
		ibv.EventQPError:  {ibv.EventQPError},
		ibv.EventCQError:  {ibv.EventCQError},
		ibv.EventSRQError: {ibv.EventSRQError, ibv.EventQPError},
	} {
		inLab(t, Config{}, func(l *lab) {
			t, client := l.t, l.resolve()
			var heard []ibv.EventType
			hear := func(event ibv.Event) { heard = append(heard, event.Type) }
			cq, err := client.dev.CreateCQ(ibv.CQConfig{Entries: 1, OnEvent: hear})
			require.NoError(t, err)
			srq, err := client.pd.CreateSRQ(ibv.SRQConfig{Depth: 1, OnEvent: hear})
			require.NoError(t, err)
			q, err := client.pd.(ibv.ManualPD).CreateQP(ibv.QPConfig{CQ: cq, SRQ: srq, OnEvent: hear})
			require.NoError(t, err)
			l.clientHost.Inject(clientAddr, fault)
			synctest.Wait()
			assert.Equal(t, want, heard)

			_, err = cq.Poll(nil)
			assert.Equal(t, fault == ibv.EventCQError, err != nil)
			assert.Equal(t, fault == ibv.EventSRQError, srq.ArmLimit(1) != nil)
			attr, err := q.Query()
			require.NoError(t, err)
			assert.Equal(t, slices.Contains(want, ibv.EventQPError), attr.State == ibv.StateError)
			require.NoError(t, errors.Join(q.Close(), srq.Close(), cq.Close()))
		})
	}
}

// atEitherPort runs a test with the dialer's port, and then with the listener's.
func atEitherPort(t *testing.T, cfg Config, test func(l *lab, h *Host, addr netip.Addr)) {
	inLab(t, cfg, func(l *lab) { test(l, l.clientHost, clientAddr) })
	inLab(t, cfg, func(l *lab) { test(l, l.serverHost, serverAddr) })
}

func TestSilence(t *testing.T) {
	const timeout = 5 * time.Second
	atEitherPort(t, Config{RetryTimeout: timeout}, func(l *lab, h *Host, addr netip.Addr) {
		t := l.t
		client, server := l.connect()
		events := newEventLog()
		defer client.dev.Subscribe(events.record)()
		defer server.dev.Subscribe(events.record)()
		h.Silence(addr, true)
		addrs, err := h.LocalAddrs(ibv.Path{})
		require.NoError(t, err)
		assert.Len(t, addrs, 1, "the port looks active")
		r, id := server.offer(8), client.send([]byte("held"))
		settle()
		server.expectNothing()
		h.Silence(addr, false)
		client.succeeds(id, ibv.OpSend)
		server.receives(r, []byte("held"))

		h.Silence(addr, true)
		start := time.Now()
		client.fails(client.send([]byte("lost")), ibv.StatusRetryExceeded)
		assert.Equal(t, timeout, time.Since(start))
		require.ErrorIs(t, await(l.fixture, l.dial(l.ctx, l.resolve(), nil), "Connect").err, syscall.EHOSTUNREACH)
		assert.Equal(t, 2*timeout, time.Since(start))
		require.NoError(t, client.endpoint.Disconnect())
		time.Sleep(2 * timeout)
		assert.Empty(t, server.events)
		assert.Empty(t, events)

		h.Silence(addr, false)
		client, server = l.connect()
		transfer(client, server, []byte("back"))
	})
}

func TestLimitPackets(t *testing.T) {
	const limit, timeout = 1024, 5 * time.Second
	atEitherPort(t, Config{RetryTimeout: timeout}, func(l *lab, h *Host, addr netip.Addr) {
		h.LimitPackets(addr, 1)
		client, server := l.connect()
		h.LimitPackets(addr, limit)
		transfer(client, server, pattern(limit, 1))
		large := pattern(limit+1, 2)
		r, id := server.offer(len(large)), client.send(large)
		settle()
		server.expectNothing()
		h.LimitPackets(addr, 0)
		client.succeeds(id, ibv.OpSend)
		server.receives(r, large)

		h.LimitPackets(addr, limit)
		server.offer(len(large))
		start, id := time.Now(), client.send(large)
		settle()
		h.LimitPackets(addr, limit-1) // A change that does not help gives no more time.
		client.fails(id, ibv.StatusRetryExceeded)
		assert.Equal(l.t, timeout, time.Since(start))
		server.expectNothing()

		h.LimitPackets(addr, -1)
		l.claim("-1 bytes")
	})
}

func TestLimitPacketsHoldsBufferedSends(t *testing.T) {
	inLab(t, Config{IWARP: true, RetryTimeout: 5 * time.Second}, func(l *lab) {
		client, server := l.connect()
		l.serverHost.LimitPackets(serverAddr, 4)
		first, second := server.offer(8), server.offer(8)
		client.succeeds(client.send([]byte("large")), ibv.OpSend)
		client.succeeds(client.send([]byte("x")), ibv.OpSend)
		settle()
		server.expectNothing()
		l.serverHost.LimitPackets(serverAddr, 0)
		server.receives(first, []byte("large"))
		server.receives(second, []byte("x"))
	})
}

func TestTapTellsInlineSends(t *testing.T) {
	corruptInline := func(m Message) {
		if m.Inline {
			m.Data[0] = '?'
		}
	}
	for _, iWARP := range []bool{false, true} {
		inLab(t, Config{IWARP: iWARP, Tap: corruptInline}, func(l *lab) {
			client, server := l.connect()
			transfer(client, server, []byte("whole"))
			r := server.offer(8)
			client.post(ibv.OpSend, ibv.SendInline, ibv.SGE{Buf: []byte("inline")})
			server.receives(r, []byte("?nline"))
		})
	}
}

func TestLocalAddrsFollowFaults(t *testing.T) {
	second, third := netip.MustParseAddr("fd00::1"), netip.MustParseAddr("10.0.1.1")
	h := NewFabric(t, Config{Ports: 2}).Host(clientAddr, second, third, netip.MustParseAddr("169.254.0.1"))
	all := []ibv.PortAddr{{Addr: clientAddr, Device: "sim0", Port: 1}, {Addr: second, Device: "sim0", Port: 2}, {Addr: third, Device: "sim1", Port: 1}}
	expect := func(want []ibv.PortAddr) {
		t.Helper()
		addrs, err := h.LocalAddrs(ibv.Path{})
		require.NoError(t, err)
		assert.Equal(t, want, addrs)
	}
	expect(all)
	h.Inject(clientAddr, ibv.EventPortDown)
	expect(all[1:])
	h.Inject(third, ibv.EventDeviceRemoved)
	expect(all[1:2])
	h.Inject(clientAddr, ibv.EventPortUp)
	h.RestoreDevice(third)
	expect(all)
}
