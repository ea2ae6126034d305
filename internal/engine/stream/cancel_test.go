package stream_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/rsock"
)

// A steppedProvider calls step around each thing that a Dial asks of it.
type steppedProvider struct {
	ibv.Provider
	step func()
}

type steppedEndpoint struct {
	ibv.Endpoint
	step func()
}

func (p steppedProvider) Resolve(ctx context.Context, dst netip.AddrPort, opts ibv.DialOptions) (ibv.Endpoint, error) {
	p.step()
	e, err := p.Provider.Resolve(ctx, dst, opts)
	p.step()
	return steppedEndpoint{e, p.step}, err
}

func (e steppedEndpoint) CreateQP(pd ibv.PD, cfg ibv.QPConfig) (ibv.QP, error) {
	e.step()
	return e.Endpoint.CreateQP(pd, cfg)
}

func (e steppedEndpoint) Connect(ctx context.Context, params ibv.ConnParams) ([]byte, error) {
	e.step()
	defer e.step()
	return e.Endpoint.Connect(ctx, params)
}

func TestDialCancelledAtEachStep(t *testing.T) {
	// The steps: before Dial, the provider's five, and the listener's Admit.
	const steps, answered = 7, 6
	for at := range steps {
		t.Run(fmt.Sprint("step ", at), func(t *testing.T) {
			var step func()
			s := setup{listen: rsock.ListenConfig{Backlog: 1, Admit: func(rsock.Request) bool { step(); return true }}}
			onBothQueues(t, s, func(t *testing.T, w *world) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				var count atomic.Int32
				step = func() {
					if int(count.Add(1)) == at+1 {
						cancel()
						time.Sleep(time.Millisecond)
					}
				}
				stack, err := rsock.NewStack(steppedProvider{w.client.Host, step}, w.stack)
				require.NoError(t, err)
				defer func() { _ = stack.Close() }()
				step()
				c, err := stack.Dial(ctx, w.server.addr, rsock.DialConfig{Config: w.conn})
				if at < answered {
					require.ErrorIs(t, err, context.Canceled)
				}
				finishCancelledDial(t, w, c, err)
			})
		})
	}
}

func TestDialCancelledWithMessagesInFlight(t *testing.T) {
	for seed := range uint64(60) {
		s := setup{
			fabric: ibvtest.Config{Seed: seed, MaxDelay: time.Millisecond, IWARP: seed%2 == 0},
			stack:  rsock.StackConfig{SegmentSize: 1024}, listen: rsock.ListenConfig{Backlog: 1},
		}
		simulate(t, s, func(t *testing.T, w *world) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Duration(seed)*10*time.Microsecond)
			defer cancel()
			c, err := w.client.stack.Dial(ctx, w.server.addr, rsock.DialConfig{Config: w.conn})
			if err != nil {
				require.ErrorIs(t, err, context.DeadlineExceeded, "seed %d", seed)
			}
			finishCancelledDial(t, w, c, err)
		})
	}
}

// finishCancelledDial checks that a dial gave a sound connection or left
// nothing behind.
func finishCancelledDial(t *testing.T, w *world, c *rsock.Conn, err error) {
	t.Helper()
	require.Equal(t, err == nil, c != nil)
	idle(time.Second / 2)
	if err == nil {
		accepted, err := w.server.ln.AcceptConn()
		require.NoError(t, err)
		exchange(t, 10, pair{c, accepted})
		require.NoError(t, errors.Join(c.Close(), accepted.Close()))
	}
	idle(2 * time.Second)
	assert.Zero(t, w.client.Counters().PinnedBytes)
	assert.Zero(t, w.server.Counters().PinnedBytes)
	exchange(t, 10, w.connect())
}

func TestStackCloseEndsADialInProgress(t *testing.T) {
	simulate(t, setup{}, func(t *testing.T, w *world) {
		w.server.Pause()
		dialed := start(func() error { _, err := w.dial(w.client, w.server.addr); return err })
		require.NoError(t, w.client.stack.Close())
		require.ErrorIs(t, <-dialed, net.ErrClosed)
	})
}
