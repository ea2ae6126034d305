package ibvtest

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

// portAttempts allows for another process taking a port that was just freed.
const portAttempts = 3

func unpadded(data []byte) []byte { return bytes.TrimRight(data, "\x00") }

func (x *fixture) expectRefusedOrReset(err error) {
	x.t.Helper()
	require.True(x.t, errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ECONNRESET), "got %v", err)
}

func checkConnect(x *fixture) {
	t := x.t
	question, answer := pattern(ibv.MaxPrivateData, 1), pattern(ibv.MaxPrivateData, 2)
	client := x.resolve()
	result := x.dial(x.ctx, client, question)
	server := x.server.equip(x.request())
	assert.Equal(t, question, unpadded(server.endpoint.PrivateData()))
	early := server.offer(8)
	require.NoError(t, server.endpoint.Accept(x.terms(server, answer)))
	dialed := await(x, result, "Connect")
	require.NoError(t, dialed.err)
	assert.Equal(t, answer, unpadded(dialed.data))

	// The dialer speaks at once, whether or not the acceptor has had its event.
	client.succeeds(client.send([]byte("first")), ibv.OpSend)
	server.receives(early, []byte("first"))
	x.hear(server.events, ibv.EventEstablished)

	assert.Equal(t, x.rig.Addr.WithZone(""), x.listener.Addr().Addr().WithZone(""))
	assert.Equal(t, x.listener.Addr().Port(), client.endpoint.RemoteAddr().Port())
	assert.Equal(t, client.endpoint.RemoteAddr(), server.endpoint.LocalAddr())
	assert.Equal(t, client.endpoint.LocalAddr(), server.endpoint.RemoteAddr())
	for _, e := range []*end{client, server} {
		local := e.endpoint.LocalAddr()
		assert.NotZero(t, local.Port())
		assert.Equal(t, x.rig.Addr.Is4(), local.Addr().Is4())
		checkDevice(e)
	}
}

func checkDevice(e *end) {
	t, attr := e.t, e.attr
	assert.NotEmpty(t, attr.Name)
	assert.Positive(t, min(attr.CompletionVectors, attr.MaxQP, attr.MaxCQ, attr.MaxCQEntries, attr.MaxSendDepth))
	assert.Positive(t, max(attr.MaxRecvDepth, attr.MaxSRQDepth))
	assert.GreaterOrEqual(t, attr.MaxSGE, 2)
	assert.True(t, attr.OneSided || !attr.Atomics, "atomics are one-sided")
	port, err := e.dev.QueryPort(e.endpoint.Port())
	require.NoError(t, err)
	assert.True(t, port.Active)
	_, err = e.dev.QueryPort(attr.Ports + 1)
	require.Error(t, err)
	_, err = e.pd.AllocMR(0, ibv.AccessLocalWrite)
	require.Error(t, err)

	mem := e.region(5000, ibv.AccessLocalWrite).Bytes()
	require.GreaterOrEqual(t, len(mem), 5000)
	assert.Zero(t, address(mem)%pageSize)
	assert.Empty(t, unpadded(mem))

	e.dev.Retain()
	e.dev.Subscribe(func(ibv.Event) {})()
	e.dev.Release()
}

func checkReject(x *fixture) {
	reason := pattern(ibv.MaxPrivateData, 3)
	result := x.dial(x.ctx, x.resolve(), nil)
	require.NoError(x.t, x.request().Reject(reason))
	err := await(x, result, "Connect").err
	require.ErrorIs(x.t, err, syscall.ECONNREFUSED)
	var rejection *ibv.RejectError
	require.ErrorAs(x.t, err, &rejection)
	assert.Equal(x.t, reason, unpadded(rejection.PrivateData))
}

func checkUnansweredRequest(x *fixture) {
	result := x.dial(x.ctx, x.resolve(), nil)
	require.NoError(x.t, x.request().Close())
	x.expectRefusedOrReset(await(x, result, "Connect").err)
}

// freedAddr returns the address of a listener that is now closed.
func (x *fixture) freedAddr() netip.AddrPort {
	addr := x.listen(ibv.ListenOptions{})
	require.NoError(x.t, x.listener.Close())
	x.listener = nil
	return addr
}

func checkNobodyListens(x *fixture) {
	var err error
	for range portAttempts {
		var e ibv.Endpoint
		if e, err = x.rig.Client.Resolve(x.ctx, x.freedAddr(), ibv.DialOptions{}); err == nil {
			err = await(x, x.dial(x.ctx, x.client.adopt(e), nil), "Connect").err
			x.client.close()
		}
		if err != nil {
			break
		}
	}
	require.ErrorIs(x.t, err, syscall.ECONNREFUSED)
}

func checkPortInUse(x *fixture) {
	var err error
	for range portAttempts {
		var l ibv.Listener
		if l, err = x.rig.Server.Listen(x.freedAddr(), ibv.ListenOptions{}); err == nil {
			x.listener = l
			break
		}
	}
	require.NoError(x.t, err, "Close must free the port")
	require.NotZero(x.t, x.listener.Addr().Port())
	_, err = x.rig.Server.Listen(x.listener.Addr(), ibv.ListenOptions{})
	require.ErrorIs(x.t, err, syscall.EADDRINUSE)
}

func checkCancelConnect(x *fixture) {
	ctx, cancel := context.WithCancel(x.ctx)
	defer cancel()
	result := x.dial(ctx, x.resolve(), nil)
	server := x.server.equip(x.request())
	cancel()
	require.ErrorIs(x.t, await(x, result, "Connect").err, context.Canceled)
	x.client.close()

	// The acceptor learns of it from Accept, or else from an event.
	if server.endpoint.Accept(x.terms(server, nil)) == nil {
		for await(x, server.events, "the end of the withdrawn request") == ibv.EventEstablished {
			continue
		}
	}
}

func checkBacklog(x *fixture) {
	x.listen(ibv.ListenOptions{Backlog: 1})
	first, second := x.resolve(), x.resolve()
	waiting, other := x.dial(x.ctx, first, nil), x.dial(x.ctx, second, nil)
	var refused dialResult
	select {
	case refused = <-other:
	case refused = <-waiting:
		waiting = other
	}
	require.ErrorIs(x.t, refused.err, syscall.ECONNREFUSED)
	require.Empty(x.t, waiting, "the request within the backlog must wait")
	require.NoError(x.t, x.listener.Close())
	x.expectRefusedOrReset(await(x, waiting, "the rejection of the waiting request").err)
}

func checkListenerClose(x *fixture) {
	client, server := x.connect()
	result := make(chan error, 1)
	go func() {
		_, err := x.listener.Accept()
		result <- err
	}()
	require.NoError(x.t, x.listener.Close())
	require.ErrorIs(x.t, await(x, result, "Accept"), net.ErrClosed)
	transfer(client, server, []byte("outlives its listener"))

	x.server.close()
	x.hear(client.events, ibv.EventDisconnected)
}

func checkDisconnectAfterData(x *fixture) {
	client, server := x.connect()
	receives := burst(client, server, 8)
	server.offer(8)
	require.NoError(x.t, client.endpoint.Disconnect())
	x.hear(server.events, ibv.EventDisconnected)
	for i, r := range receives {
		c, ok := server.poll()
		require.True(x.t, ok, "message %d must be in the CQ before the event", i)
		server.early = append(server.early, c)
		server.receives(r, pattern(32, i))
	}
	// No flush touches the receives of an SRQ.
	if !server.attr.DisconnectFlushes || server.srq != nil {
		server.expectNothing()
	}
	require.NoError(x.t, server.endpoint.Disconnect())
}
