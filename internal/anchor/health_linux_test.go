package anchor_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
)

// The clock in these tests is the bubble's.

// vanishWithQuestion has the second host's device take a question, and then drop off the fabric.
func (r *rig) vanishWithQuestion(meanwhile func(*pair)) *pair {
	p := r.connect()
	r.moveToPath(p)
	r.hosts[1].Pause()
	r.t.Cleanup(r.hosts[1].Resume)
	r.write(p.ends[0], []byte("unanswered"))
	meanwhile(p)
	time.Sleep(5 * time.Second)
	r.hosts[1].Silence(simulatedAddrs[1], true)
	require.True(r.t, p.conn(0).OnPath(), "a peer that is only stopped")
	return p
}

func TestPathThatVanishesWithAQuestionIsFoundOut(t *testing.T) {
	cfg := ibvtest.Config{RetryTimeout: 7 * time.Second}
	t.Run("once the anchor has failed", func(t *testing.T) {
		simulated(t, cfg, func(t *testing.T, r *rig) {
			p := r.vanishWithQuestion(func(p *pair) { p.link.Kill(0, syscall.ECONNRESET) })
			start := time.Now()
			_, err := p.ends[0].Read(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ECONNRESET)
			assert.Less(t, time.Since(start), 10*time.Second)
		})
	})
	t.Run("under traffic on the anchor", func(t *testing.T) {
		simulated(t, cfg, func(t *testing.T, r *rig) {
			p := r.vanishWithQuestion(func(*pair) {})
			for range 20 {
				r.write(p.ends[0], []byte{1})
				time.Sleep(100 * time.Millisecond)
			}
			assert.False(t, p.conn(0).OnPath())
		})
	})
}

func TestFlappingPortIsShunnedForLongerEachTime(t *testing.T) {
	simulated(t, ibvtest.Config{RetryTimeout: 7 * time.Second}, func(t *testing.T, r *rig) {
		p := r.connect()
		r.moveToPath(p)
		var last time.Duration
		for range 4 {
			r.hosts[0].Inject(simulatedAddrs[0], ibv.EventPortDown)
			r.await("a move to the anchor", func() bool {
				r.send(p, 0, []byte{1})
				return p.conn(0).Stats().Carrier == "tcp"
			})
			r.hosts[0].Inject(simulatedAddrs[0], ibv.EventPortUp)
			up := time.Now()
			r.moveToPath(p)
			require.Greater(t, time.Since(up), last*3/2+100*time.Millisecond)
			last = time.Since(up)
		}
	})
}
