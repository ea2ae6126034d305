package negotiate

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

var shortages = map[string]ibvtest.Config{
	"queue pairs":   {MaxQP: 3},
	"locked memory": {NoSRQ: true, Memlock: 2 << 20},
}

func TestFirstDialAmidBusyConnectionsGetsAPath(t *testing.T) {
	run, wait := sideBySide(t)
	defer wait()
	for name, cfg := range shortages {
		run(name, func(t *testing.T) {
			c := newCluster(t, cfg)
			hub := c.node(1)
			var echoes []echo
			var busy sync.WaitGroup
			defer busy.Wait()
			traffic, stop := context.WithCancel(t.Context())
			defer stop()
			for len(echoes) == len(hub.stack(RDMA).Streams()) {
				require.Less(t, len(echoes), 100, "nothing is scarce")
				e := newLink(hub, c.node(1)).dial()
				requireTransport(t, RDMA, e.client)
				echoes = append(echoes, e)
				busy.Go(func() {
					for ; traffic.Err() == nil; time.Sleep(10 * time.Millisecond) {
						e.exchange()
					}
				})
			}
			stop()
			busy.Wait()
			for _, e := range echoes { // and whichever gave way returns
				e.awaitCarrier(RDMA)
				e.finish()
			}
		})
	}
}

func TestFirstDialsAllAtOnceCanAllGetAPath(t *testing.T) {
	c := newCluster(t, shortages["queue pairs"])
	hub := c.node(1)
	hub.firstAnswerWait = patience
	links, echoes := make([]link, 12), make([]echo, 12)
	for i := range links {
		links[i] = newLink(hub, c.node(1))
	}
	var dials sync.WaitGroup
	for i, l := range links {
		dials.Go(func() { echoes[i] = l.dial() })
	}
	dials.Wait()
	for _, e := range echoes {
		e.awaitCarrier(RDMA)
		e.finish()
	}
}

// A fullAdapter fails every dial while it is full, and counts them. No yield helps.
type fullAdapter struct {
	*ibvtest.Host
	full  atomic.Bool
	tries atomic.Int32
}

func (a *fullAdapter) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	if a.full.Load() {
		a.tries.Add(1)
		return nil, syscall.ENOBUFS
	}
	return a.Host.Resolve(ctx, dst, opts)
}

func TestOnlyOneDialWaitsForRoomInVain(t *testing.T) {
	c := newCluster(t, ibvtest.Config{})
	hub := c.node(1)
	adapter := &fullAdapter{Host: hub.adapter}
	hub.process = newProcess(t, HostConfig{RDMA: adapter})
	triesOfADial := func() int32 {
		l := newLink(hub, c.node(1))
		adapter.full.Store(true)
		defer adapter.full.Store(false)
		requireReason(t, hub.dial(l.ln, l.cfg), ReasonNoMemory)
		return adapter.tries.Swap(0)
	}
	assert.EqualValues(t, 1, triesOfADial(), "no connection has a path to give")
	newLink(hub, c.node(1)).dial().awaitCarrier(RDMA)
	assert.Greater(t, triesOfADial(), int32(1))
	require.NotNil(t, hub.lackedRoom.Swap(new(time.Now().Add(time.Hour))))
	assert.EqualValues(t, 1, triesOfADial())
}

func TestFirstDialStopsTakingPathsWhereThatDoesNotHelp(t *testing.T) {
	c := newCluster(t, ibvtest.Config{})
	hub := c.node(1)
	adapter := &fullAdapter{Host: hub.adapter}
	hub.process = newProcess(t, HostConfig{RDMA: adapter})
	const paths = 8
	for range paths {
		requireTransport(t, RDMA, newLink(hub, c.node(1)).dial().client)
	}
	l := newLink(hub, c.node(1))
	adapter.full.Store(true)
	requireReason(t, hub.dial(l.ln, l.cfg), ReasonNoMemory)
	assert.GreaterOrEqual(t, hub.countPaths(), paths-maxUnusedRoom)
}

// A crampedAdapter finds routes while it is full, but makes no queue pair. No yield helps.
type crampedAdapter struct {
	*ibvtest.Host
	full atomic.Bool
}

func (a *crampedAdapter) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	endpoint, err := a.Host.Resolve(ctx, dst, opts)
	if err == nil && a.full.Load() {
		endpoint = crampedEndpoint{endpoint}
	}
	return endpoint, err
}

type crampedEndpoint struct{ ibv.Endpoint }

func (crampedEndpoint) CreateQP(ibv.PD, ibv.QPConfig) (ibv.QP, error) { return nil, syscall.ENOMEM }

func TestFirstDialStopsTakingIdlePathsWhereThatDoesNotHelp(t *testing.T) {
	c := newCluster(t, ibvtest.Config{})
	hub := c.node(1)
	adapter := &crampedAdapter{Host: hub.adapter}
	hub.process = newProcess(t, HostConfig{RDMA: adapter})
	const paths, takenByFirstOffer = 20, 3
	first, second := newLink(hub, c.node(1)), newLink(hub, c.node(1))
	for range paths + 1 {
		client, _ := hub.connect(first.ln, first.cfg)
		requireTransport(t, RDMA, client)
	}
	time.Sleep(2 * busyWindow) // which makes them idle
	require.Eventually(t, func() bool { return hub.anchored.MakeRoom(t.Context()) }, patience, time.Millisecond)
	held := hub.countPaths()
	adapter.full.Store(true)
	requireReason(t, hub.dial(second.ln, second.cfg), ReasonNoMemory)
	assert.GreaterOrEqual(t, hub.countPaths(), held-takenByFirstOffer-maxUnusedRoom)
}
