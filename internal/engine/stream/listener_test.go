package stream_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock"
)

func TestScreenHearsOfAHandshakeThatFails(t *testing.T) {
	var (
		abandoned atomic.Int32
		screened  = func() {}
		refusal   error
	)
	screen := func(stack.Request) (func(), error) {
		screened()
		return func() { abandoned.Add(1) }, refusal
	}
	simulate(t, setup{}, func(t *testing.T, w *world) {
		require.NoError(t, w.server.ln.Close())
		_, err := w.server.engine().Listen(w.server.addr, stack.ListenConfig{Config: stack.Config(w.conn), Screen: screen})
		require.NoError(t, err)
		conn, err := w.dial(w.client, w.server.addr)
		require.NoError(t, err)
		require.NoError(t, conn.Close())

		refusal = wire.RefusedOffer
		_, err = w.dial(w.client, w.server.addr)
		require.ErrorIs(t, err, wire.RefusedOffer)
		refusal = errors.New("for the log alone")
		_, err = w.dial(w.client, w.server.addr)
		require.EqualError(t, err, syscall.ECONNREFUSED.Error())
		synctest.Wait()
		require.Zero(t, abandoned.Load())

		ctx, cancel := context.WithCancel(t.Context())
		refusal, screened = nil, func() {
			cancel()
			time.Sleep(time.Millisecond)
		}
		_, err = w.client.stack.Dial(ctx, w.server.addr, rsock.DialConfig{Config: w.conn})
		require.ErrorIs(t, err, context.Canceled)
		time.Sleep(time.Second)
		assert.EqualValues(t, 1, abandoned.Load())
	})
}

func TestDroppedListenerIsClosedUnlessAcceptWaits(t *testing.T) {
	addr := netip.MustParseAddrPort("10.0.0.1:7")
	stack, err := rsock.NewStack(ibvtest.NewFabric(t, ibvtest.Config{}).Host(addr.Addr()), rsock.StackConfig{})
	require.NoError(t, err)
	defer func() { assert.NoError(t, stack.Close()) }()
	ln, err := stack.Listen(addr, rsock.ListenConfig{})
	require.NoError(t, err)

	accepted := make(chan error)
	go func(ln net.Listener) {
		_, err := ln.Accept()
		accepted <- err
	}(ln)
	for range 5 {
		runtime.GC()
		runtime.Gosched()
	}
	_, err = stack.Dial(t.Context(), addr, rsock.DialConfig{})
	require.NoError(t, err)
	require.NoError(t, <-accepted)

	assert.Eventually(t, func() bool {
		runtime.GC()
		_, err := stack.Listen(addr, rsock.ListenConfig{})
		return err == nil
	}, time.Minute, time.Millisecond)
}
