package ibv_test

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

// These are the cases that need a simulated fault or clock. The rest are in
// ibvtest.RunSuite, and run on every provider.

func simulated(t *testing.T) (*ibvtest.Host, ibv.PD, ibv.CQ) {
	host := ibvtest.NewFabric(t, ibvtest.Config{}).Host(netip.MustParseAddr("10.0.0.1"))
	dev, err := host.OpenDevice("")
	require.NoError(t, err)
	pd, err := dev.AllocPD()
	require.NoError(t, err)
	cq, err := dev.CreateCQ(ibv.CQConfig{Entries: 1})
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, cq.Close())
		assert.NoError(t, pd.Close())
		dev.Release()
	})
	return host, pd, cq
}

func TestWaitSleepsUntilTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, _, cq := simulated(t)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		_, err := ibv.WaitCompletions(ctx, cq, make([]ibv.Completion, 1))
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.EqualValues(t, 1, host.Counters().Arms)
	})
}

func TestWaitReportsFailures(t *testing.T) {
	for call := 1; call <= 3; call++ { // Poll, Arm, Poll
		synctest.Test(t, func(t *testing.T) {
			host, _, cq := simulated(t)
			_, err := ibv.WaitCompletions(t.Context(), cq, nil)
			require.ErrorContains(t, err, "no room")
			host.FailCall(call)
			_, err = ibv.WaitCompletions(t.Context(), cq, make([]ibv.Completion, 1))
			assert.ErrorIs(t, err, syscall.EIO)
		})
	}
}

func TestFaultEndsABlockedWait(t *testing.T) {
	for _, fault := range []ibv.EventType{ibv.EventCQError, ibv.EventDeviceFatal, ibv.EventDeviceRemoved} {
		synctest.Test(t, func(t *testing.T) {
			host, _, cq := simulated(t)
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
			defer cancel()
			time.AfterFunc(time.Second, func() { host.Inject(netip.MustParseAddr("10.0.0.1"), fault) })
			_, err := ibv.WaitCompletions(ctx, cq, make([]ibv.Completion, 1))
			assert.ErrorIs(t, err, syscall.EIO, "%v", fault)
		})
	}
}

func TestPoolRefusesBadLimits(t *testing.T) {
	_, pd, _ := simulated(t)
	for _, c := range []struct {
		pd          ibv.PD
		limit, size int
	}{{nil, 1, 1}, {pd, 0, 1}, {pd, 1, 0}} {
		_, err := ibv.NewMRPool(c.pd, c.limit, c.size, 0)
		assert.Error(t, err)
	}
}

func TestPoolKeepsCountThroughFailures(t *testing.T) {
	host, pd, _ := simulated(t)
	pool, err := ibv.NewMRPool(pd, 1, 64, ibv.AccessRemoteRead)
	require.NoError(t, err)
	host.FailCall(1)
	_, err = pool.Get()
	require.ErrorIs(t, err, syscall.EIO)
	region, err := pool.Get()
	require.NoError(t, err)

	host.FailCall(1)
	require.ErrorIs(t, pool.Put(region), syscall.EIO)
	_, err = pool.Get()
	require.ErrorIs(t, err, ibv.ErrPoolExhausted, "a region whose key may still work no longer counts")

	host.FailCall(1)
	require.ErrorIs(t, pool.Close(), syscall.EIO)
	require.NoError(t, pool.Close())
	require.NoError(t, pool.Put(region))
	require.Error(t, pool.Put(nil))
}

func TestPoolLimitHoldsAmongGoroutines(t *testing.T) {
	_, pd, _ := simulated(t)
	pool, err := ibv.NewMRPool(pd, 3, 64, 0)
	require.NoError(t, err)
	var granted atomic.Int32
	var tried, done sync.WaitGroup
	tried.Add(16)
	for range 16 {
		done.Go(func() {
			region, err := pool.Get()
			tried.Done()
			tried.Wait()
			if err != nil {
				assert.ErrorIs(t, err, ibv.ErrPoolExhausted)
				return
			}
			granted.Add(1)
			assert.NoError(t, pool.Put(region))
		})
	}
	done.Wait()
	assert.EqualValues(t, 3, granted.Load())
}

// The Example cannot see an object left open, nor try other timings.
func TestConnectExampleUnderDelays(t *testing.T) {
	addr := netip.MustParseAddrPort("10.0.0.2:7471")
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			fabric := ibvtest.NewFabric(t, ibvtest.Config{MaxDelay: time.Millisecond, Seed: seed, IWARP: seed%2 == 0})
			listener := must(fabric.Host(addr.Addr()).Listen(addr, ibv.ListenOptions{}))
			defer listener.Close()
			var sender sync.WaitGroup
			sender.Go(func() { send(t.Context(), fabric.Host(netip.MustParseAddr("10.0.0.1")), addr, "hello") })
			assert.Equal(t, "hello", receive(t.Context(), listener))
			sender.Wait()
		})
	}
}

func TestExampleOnTheSimulator(t *testing.T) {
	dev, err := ibvtest.NewFabric(t, ibvtest.Config{}).Host(netip.MustParseAddr("10.0.0.1")).OpenDevice("")
	require.NoError(t, err)
	defer dev.Release()
	assert.Equal(t, "hello", sendToSelf(dev, "hello"))
}
