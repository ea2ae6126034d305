package anchor_test

import (
	"errors"
	"io"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/anchor/anchortest"
	"github.com/rsock-go/rnet/internal/engine/stack"
)

// joinLate kills the dialing end's anchor, and has it join a path well after the
// listening end has ended the old one. between runs in that gap, and ends the proof.
func (r *rig) joinLate(p *pair, between func() error) error {
	r.moveToPath(p)
	p.link.Kill(0, syscall.ETIMEDOUT)
	time.Sleep(time.Second)
	s, err := r.door.Dial(r.stacks[0], stack.DialConfig{Config: r.config}, p.number)
	require.NoError(r.t, err)
	r.t.Cleanup(s.Reset)
	return p.conn(0).Join(s, func() error {
		require.NoError(r.t, anchortest.Prove(s))
		time.Sleep(time.Second)
		defer time.Sleep(time.Second)
		return between()
	})
}

func TestConnectionWithNoAnchorOutlivesAChangeOfPath(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p, got := r.connect(), make([]byte, 4)
		var calls sync.WaitGroup
		defer calls.Wait()
		require.NoError(t, r.joinLate(p, func() error {
			calls.Go(func() {
				_, err := p.ends[0].Write([]byte("ping"))
				assert.NoError(t, err)
			})
			calls.Go(func() {
				_, err := io.ReadFull(p.ends[0], got)
				assert.NoError(t, err)
			})
			return nil
		}))
		r.expect(p.ends[1], []byte("ping"))
		r.write(p.ends[1], []byte("pong"))
		calls.Wait()
		assert.Equal(t, "pong", string(got))
	})
}

func TestJoinThatFailsEndsTheCallsThatWaitedForIt(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p, errProof := r.connect(), errors.New("no proof")
		var calls sync.WaitGroup
		defer calls.Wait()
		require.ErrorIs(t, r.joinLate(p, func() error {
			for _, call := range []func([]byte) (int, error){p.ends[0].Read, p.ends[0].Write} {
				calls.Go(func() {
					_, err := call([]byte{1})
					assert.ErrorIs(t, err, syscall.ETIMEDOUT)
				})
			}
			return errProof
		}), errProof)
		failed := time.Now()
		calls.Wait()
		assert.Zero(t, time.Since(failed))
	})
}

func TestPathThatCannotBeTakenIsNotProved(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p := r.connect()
		p.conn(1).Reset()
		s, err := r.door.Dial(r.stacks[0], stack.DialConfig{Config: r.config}, p.number)
		require.NoError(t, err)
		defer s.Reset()
		require.ErrorIs(t, anchortest.Prove(s), syscall.ECONNRESET)
	})
}

func TestKeeperMayLookAtAConnectionAmidItsClose(t *testing.T) {
	simulated(t, ibvtest.Config{}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.write(p.ends[0], []byte("still in the log"))
		p.conn(0).StopSending()
		assert.False(t, p.conn(0).NeedsPath())
		p.conn(0).CloseCarriers()
		r.expect(p.ends[1], []byte("still in the log"))
	})
}
