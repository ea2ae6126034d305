package anchor_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/shm"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

// A meddler is an shm provider whose dialed queue pairs answer as a test wants.
type meddler struct {
	ibv.Provider
	otherUser atomic.Bool
	claims    atomic.Int32
	// nextSend takes the place of one TrySend, which it is given.
	nextSend atomic.Pointer[func(send func() ibv.Delivery) ibv.Delivery]
}

func (m *meddler) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	endpoint, err := m.Provider.Resolve(ctx, dst, opts)
	return meddledEndpoint{endpoint, m}, err
}

type meddledEndpoint struct {
	ibv.Endpoint
	meddler *meddler
}

func (e meddledEndpoint) CreateQP(pd ibv.PD, cfg ibv.QPConfig) (ibv.QP, error) {
	qp, err := e.Endpoint.CreateQP(pd, cfg)
	if err != nil {
		return nil, err
	}
	return &meddledQP{QP: qp, PublishingQP: qp.(ibv.PublishingQP), direct: qp.(ibv.DirectQP), meddler: e.meddler}, nil
}

type meddledQP struct {
	ibv.QP
	ibv.PublishingQP
	direct  ibv.DirectQP
	meddler *meddler
	doubted atomic.Bool
}

func (q *meddledQP) Published() bool { return !q.doubted.Load() && q.PublishingQP.Published() }
func (q *meddledQP) SameUser() bool  { return !q.meddler.otherUser.Load() }

func (q *meddledQP) Claim(size int) ibv.Claim {
	claim := q.direct.Claim(size)
	if claim != nil {
		q.meddler.claims.Add(1)
	}
	return claim
}

func (q *meddledQP) TrySend(header, data []byte) ibv.Delivery {
	if instead := q.meddler.nextSend.Swap(nil); instead != nil {
		q.doubted.Store(true)
		return (*instead)(func() ibv.Delivery { return q.direct.TrySend(header, data) })
	}
	return q.direct.TrySend(header, data)
}

// newMeddledPair is on its path, and gets no other. The meddler is at its first end.
func newMeddledPair(t *testing.T, tcpBuffer int) (*rig, *pair, *meddler) {
	provider, err := shm.New(shm.Config{})
	require.NoError(t, err)
	r, m := &rig{t: t, transport: "shm", tcpBuffer: tcpBuffer}, &meddler{Provider: provider}
	r.open(netip.MustParseAddr("127.0.0.1"), m, provider)
	p := r.connect()
	r.moveToPath(p)
	p.keeper.Closed()
	return r, p, m
}

func TestLoanOfThePeersBufferGoesByTCPOnceItsLinkHasDied(t *testing.T) {
	for _, size := range []int{1, 32 << 10} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			r, p, m := newMeddledPair(t, 0)
			data := testbed.Bytes(1, size)
			r.write(p.ends[0], []byte("before"))
			loan, err := p.ends[0].BorrowAtLeast(size)
			require.NoError(t, err)
			require.EqualValues(t, 1, m.claims.Load())
			copy(loan.Bytes, data[:size/2])

			require.True(t, r.breakLink())
			r.await("the path's end", func() bool { return !p.conn(0).OnPath() && !p.conn(1).OnPath() })
			for _, stack := range r.stacks { // each frees its receives, and lets go of the link
				require.NoError(t, stack.Close())
			}
			copy(loan.Bytes[size/2:], data[size/2:])
			n, err := loan.Commit(size)
			require.NoError(t, err)
			require.Equal(t, size, n)
			require.NoError(t, p.ends[0].CloseWrite())

			got, err := io.ReadAll(p.ends[1])
			require.NoError(t, err)
			require.Equal(t, append([]byte("before"), data...), got)
		})
	}
}

func TestLoansAreKeptFromAnotherUser(t *testing.T) {
	r, p, m := newMeddledPair(t, 0)
	m.otherUser.Store(true)
	data := testbed.Bytes(1, 32<<10)
	loan, err := p.ends[0].BorrowAtLeast(len(data))
	require.NoError(t, err)
	require.Zero(t, m.claims.Load())
	_, err = loan.Commit(copy(loan.Bytes, data))
	require.NoError(t, err)
	r.expect(p.ends[1], data)
	require.NotZero(t, m.claims.Load(), "what has been written is no secret")
}

// The Write has no turn at the writers' lock, and its process exits straight after it.
func TestShortWriteThatMeetsTheLinksEndArrivesOnce(t *testing.T) {
	for _, arrives := range []bool{false, true} {
		t.Run(fmt.Sprint("on the path too: ", arrives), func(t *testing.T) {
			r, p, m := newMeddledPair(t, 1<<20)
			r.write(p.ends[0], []byte("first "))
			r.write(p.ends[0], []byte("second "))
			meet := func(send func() ibv.Delivery) ibv.Delivery {
				require.False(t, p.conn(0).Writing())
				if arrives {
					require.Equal(t, ibv.Published, send())
				}
				require.True(t, r.breakLink())
				return ibv.Unconfirmed
			}
			m.nextSend.Store(&meet)
			r.write(p.ends[0], []byte("third"))
			require.Nil(t, m.nextSend.Load())
			p.link.Ends[0].Exit()

			got, err := io.ReadAll(p.ends[1])
			require.NoError(t, err)
			require.Equal(t, "first second third", string(got))
		})
	}
}

func TestShortWritesNeverLandInsideALongOne(t *testing.T) {
	const long, longWrites = 1 << 20, 96
	r := newSHMRig(t)
	p := r.connect()
	r.moveToPath(p)
	// A record is one byte, repeated as often as sizes says.
	sizes := []int{long, 1, 100, 2 << 10}
	var stop atomic.Bool
	var wrote []<-chan error
	for kind, size := range sizes {
		wrote = append(wrote, testbed.Go(func() (err error) {
			for record := bytes.Repeat([]byte{byte(kind)}, size); err == nil && !stop.Load(); {
				_, err = p.ends[0].Write(record)
			}
			return err
		}))
	}
	defer stop.Store(true)
	record := make([]byte, long)
	for seen := 0; seen < longWrites; {
		_, err := io.ReadFull(p.ends[1], record[:1])
		require.NoError(t, err)
		size := sizes[record[0]]
		_, err = io.ReadFull(p.ends[1], record[1:size])
		require.NoError(t, err)
		require.Equal(t, size, bytes.Count(record[:size], record[:1]))
		if size == long {
			if seen++; seen%32 == 16 {
				r.breakLink()
			}
		}
	}
	stop.Store(true)
	drained := testbed.Go(func() error {
		_, err := io.Copy(io.Discard, p.ends[1])
		return err
	})
	for _, done := range wrote {
		require.NoError(t, testbed.Await(t, done))
	}
	require.NoError(t, p.ends[0].CloseWrite())
	require.NoError(t, testbed.Await(t, drained))
}
