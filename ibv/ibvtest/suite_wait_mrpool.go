package ibvtest

import (
	"context"
	"net"
	"sync"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

// A watchedCQ says when a goroutine is about to sleep on it.
type watchedCQ struct {
	ibv.CQ
	sleeping func()
}

func (w watchedCQ) Wait() error {
	w.sleeping()
	return w.CQ.Wait()
}

// waitDuring runs WaitCompletions, and then once it has found nothing, act.
func (x *fixture) waitDuring(ctx context.Context, cq ibv.CQ, act func()) ([]ibv.Completion, error) {
	ctx, cancel := context.WithCancel(ctx)
	var waiter sync.WaitGroup
	defer waiter.Wait()
	defer cancel()

	var n int
	var err error
	into, asleep := make([]ibv.Completion, 4), make(chan struct{})
	sleeping := sync.OnceFunc(func() { close(asleep) })
	waiter.Go(func() { n, err = ibv.WaitCompletions(ctx, watchedCQ{cq, sleeping}, into) })
	await(x, asleep, "WaitCompletions to sleep")
	act()
	waiter.Wait()
	return into[:n], err
}

func checkWaitCompletions(x *fixture) {
	t := x.t
	client, server := x.connect()
	cancelled, cancel := context.WithCancel(x.ctx)
	got, err := x.waitDuring(cancelled, server.cq, cancel)
	require.ErrorIs(t, err, context.Canceled)
	require.Empty(t, got)

	// Neither the cancellation nor a stray Wake ends the next wait.
	r := server.offer(8)
	got, err = x.waitDuring(x.ctx, server.cq, func() {
		server.cq.Wake()
		client.succeeds(client.send([]byte("awaited")), ibv.OpSend)
	})
	require.NoError(t, err)
	require.Len(t, got, 1)
	server.early = got
	server.receives(r, []byte("awaited"))

	// A call that gives up takes nothing from the queue.
	r = server.offer(8)
	client.succeeds(client.send([]byte("kept")), ibv.OpSend)
	_, err = ibv.WaitCompletions(cancelled, server.cq, make([]ibv.Completion, 1))
	require.ErrorIs(t, err, context.Canceled)
	server.receives(r, []byte("kept"))
}

func checkMRPool(x *fixture) {
	t := x.t
	client, server := x.connect()
	pool, err := ibv.NewMRPool(server.pd, 2, targetSize, ibv.AccessLocalWrite|ibv.AccessRemoteRead)
	require.NoError(t, err)
	get := func() ibv.MR {
		region, err := pool.Get()
		require.NoError(t, err)
		t.Cleanup(func() { _ = pool.Put(region) })
		require.Len(t, region.Bytes(), targetSize)
		require.Empty(t, unpadded(region.Bytes()))
		copy(region.Bytes(), pattern(8, 1))
		return region
	}
	// refused uses up a connection, since the failure breaks it.
	refused := func(from *end, at ibv.RemoteAddr) {
		into := from.buffer(8)
		from.fails(from.start(operation(ibv.OpRead, at, into)), ibv.StatusRemoteAccess)
		assert.Empty(t, unpadded(into.Buf))
	}

	returned, kept := get(), get()
	_, err = pool.Get()
	require.ErrorIs(t, err, ibv.ErrPoolExhausted)
	returnedAt, keptAt := returned.Remote(), kept.Remote()
	if client.attr.OneSided {
		assert.Equal(t, pattern(8, 1), client.read(returnedAt, 8))
	}

	require.NoError(t, pool.Put(returned))
	get()
	require.Error(t, pool.Put(returned), "a second Put")
	require.Error(t, pool.Put(server.regions[0]), "a region from elsewhere")
	_, err = pool.Get()
	require.ErrorIs(t, err, ibv.ErrPoolExhausted, "a refused Put made room")
	if client.attr.OneSided {
		assert.Equal(t, pattern(8, 1), client.read(keptAt, 8))
		refused(client, returnedAt)
	}

	require.NoError(t, pool.Close())
	_, err = pool.Get()
	require.ErrorIs(t, err, net.ErrClosed)
	if client.attr.OneSided {
		second, _ := x.connect()
		refused(second, keptAt)
	}
	assert.Equal(t, pattern(8, 1), kept.Bytes()[:8])
	require.NoError(t, pool.Put(kept))
}
