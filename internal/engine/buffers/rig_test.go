package buffers_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

const segment, chunk = 1024, sizing.ChunkBuffers

var (
	ownQueues   = sizing.Sizes{Segment: segment, BufferPrice: segment, Page: 4096, Credits: 16, Spare: chunk, SendBuffers: 2 * chunk}
	sharedQueue = sizing.Sizes{Segment: segment, Page: 4096, Credits: 16, Spare: chunk, SRQDepth: 32, MaxSRQDepth: 96, FloorReceives: 20}
)

// A fakePD counts its regions, and has one SRQ.
type fakePD struct {
	ibv.PD
	mapped, registered atomic.Int32
	err                error
	srq                fakeQueue
	onEvent            func(ibv.Event)
}

func (p *fakePD) AllocMR(size int, _ ibv.Access) (ibv.MR, error) {
	if p.err != nil {
		return nil, p.err
	}
	p.mapped.Add(1)
	p.registered.Add(1)
	return &fakeMR{pd: p, bytes: make([]byte, size), registered: 1}, nil
}

func (p *fakePD) CreateSRQ(cfg ibv.SRQConfig) (ibv.SRQ, error) {
	p.onEvent = cfg.OnEvent
	return &p.srq, nil
}

type fakeMR struct {
	ibv.MR
	pd         *fakePD
	bytes      []byte
	registered int32
}

func (m *fakeMR) Bytes() []byte     { return m.bytes }
func (m *fakeMR) LocalKey() uint32  { return 1 }
func (m *fakeMR) Deregister() error { m.pd.registered.Add(-m.registered); m.registered = 0; return nil }
func (m *fakeMR) Close() error      { m.pd.mapped.Add(-1); return m.Deregister() }

// A fakeQueue is an SRQ, or the receive queue of a QP.
type fakeQueue struct {
	ibv.QP
	posted []ibv.RecvRequest
	err    error
	// onPost, if set, runs first in PostRecv.
	onPost func()
}

func (q *fakeQueue) PostRecv(requests []ibv.RecvRequest) (int, error) {
	if q.onPost != nil {
		q.onPost()
	}
	if q.err != nil {
		return 0, q.err
	}
	q.posted = append(q.posted, requests...)
	return len(requests), nil
}

func (q *fakeQueue) ArmLimit(int) error { return nil }
func (q *fakeQueue) Close() error       { return nil }

type rig struct {
	*buffers.Pools
	t      *testing.T
	size   sizing.Sizes
	pinned *buffers.Pinned
	pd     fakePD
	batch  buffers.Batch
	// afterClose runs between Close and the check that no memory is still mapped.
	afterClose func()
}

func simulate(t *testing.T, size sizing.Sizes, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, size: size, pinned: buffers.NewPinned(1 << 20), afterClose: func() {}}
		r.Pools = buffers.NewPools(&r.size, r.pinned, func() {})
		require.NoError(t, r.Open(&r.pd, func(ibv.Event) {}))
		test(t, r)
		r.Close()
		assert.Zero(t, r.pinned.Used(), "pinned after Close")
		assert.Zero(t, r.pd.registered.Load(), "registered after Close")
		r.afterClose()
		assert.Zero(t, r.pd.mapped.Load(), "mapped after Close")
	})
}

// spendBudget keeps the pools from growing until undo.
func (r *rig) spendBudget() (undo func()) {
	left := int(r.pinned.Left())
	r.pinned.Charge(left)
	return func() { r.pinned.Give(left) }
}

func (r *rig) get(pool *buffers.Pool, n int) (got []*buffers.Buffer) {
	for range n {
		b, err := pool.Get()
		require.NoError(r.t, err)
		got = append(got, b)
	}
	return got
}

// idle lets the bubble's time pass, and then whatever it set off.
func idle(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}
