package buffers_test

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/rsock/credits"
)

// A receiver stands for a queue pair. If slow, it holds every buffer that it may.
type receiver struct {
	buffers.ReceiveQueue
	r       *rig
	offer   buffers.Offer
	queue   *fakeQueue
	slow    bool
	held    []*buffers.Buffer
	evicted int
}

func (r *rig) receiver() *receiver {
	c := &receiver{r: r, offer: r.Receives.Offer(), queue: &fakeQueue{}}
	var err error
	c.ReceiveQueue, err = r.Receives.Open(c.queue, c.offer, &r.batch, func() { c.Review() })
	require.NoError(r.t, err)
	require.NoError(r.t, c.Post())
	if c.offer.SRQ != nil {
		c.queue = &r.pd.srq
	}
	return c
}

func (c *receiver) evict() {
	require.NotEmpty(c.r.t, c.held, "evicted for a buffer that it gave back")
	c.r.Recv.Put(c.held...)
	c.held, c.evicted = nil, c.evicted+1
}

// receive handles a batch with a message for each credit.
func (c *receiver) receive() error {
	r, n := c.r, c.offer.Credits
	require.GreaterOrEqual(r.t, len(c.queue.posted), n, "a credit without a receive")
	arrived := c.queue.posted[:n]
	c.queue.posted = c.queue.posted[n:]
	err := r.Receives.Replenish(&r.batch, n)
	for _, request := range arrived {
		b := c.Take(request.ID)
		require.Same(r.t, &request.Buf[0], &b.Buf[0])
		for _, held := range c.held {
			require.NotSame(r.t, held, b, "posted while it was held")
		}
		if c.slow && c.Keep(b) {
			b.SetHolder(&buffers.Holder{Evict: c.evict})
			c.held = append(c.held, b)
		} else {
			c.Recycle(b)
		}
	}
	return errors.Join(err, c.Post(), r.Receives.Replenish(&r.batch, 0))
}

// trickle receives batches with the CQ seen empty between them.
func (c *receiver) trickle(batches int) {
	for range batches {
		c.r.batch.Drained()
		require.NoError(c.r.t, c.receive())
	}
}

func TestReceives(t *testing.T) {
	for name, test := range map[string]func(*testing.T, *rig){
		"are replaced from the same memory": func(t *testing.T, r *rig) {
			c := r.receiver()
			c.trickle(1)
			before := r.Recv.Usage()
			c.trickle(50)
			assert.Equal(t, before, r.Recv.Usage())
		},
		"leave a slow reader only the spare buffers": func(t *testing.T, r *rig) {
			c := r.receiver()
			depth := len(c.queue.posted)
			c.slow = true
			c.trickle(50)
			assert.LessOrEqual(t, r.Recv.Usage().Bytes, (depth+r.size.Spare)*segment)
			c.offer.Credits = 1
			if len(c.held) > 0 {
				c.evict()
			}
			c.trickle(1)
			assert.Len(t, c.held, 1, "what came back can be kept again")
		},
		"evict a holder only when memory runs out": func(t *testing.T, r *rig) {
			c := r.receiver()
			c.slow, c.offer.Credits = true, r.size.Spare
			c.trickle(1)
			assert.Len(t, c.held, r.size.Spare)
			defer r.spendBudget()()
			newcomer := r.receiver()
			newcomer.slow = true
			newcomer.trickle(3)
			assert.Equal(t, 1, c.evicted)
		},
		"ignore a completion of another generation": func(t *testing.T, r *rig) {
			c := r.receiver()
			assert.Nil(t, c.Take(c.queue.posted[0].ID+1<<40))
			c.trickle(1)
		},
		"report a refused post": func(t *testing.T, r *rig) {
			c := r.receiver()
			c.queue.err = syscall.EIO
			assert.ErrorIs(t, c.receive(), syscall.EIO)
		},
		"keep nothing for a closed queue pair": func(t *testing.T, r *rig) {
			before, c := r.Recv.Usage().InUse, r.receiver()
			c.trickle(3)
			c.Close()
			assert.Equal(t, before, r.Recv.Usage().InUse)
		},
		"ask for retries only if credits can outrun them": func(t *testing.T, r *rig) {
			offer := r.Receives.Offer()
			assert.Equal(t, offer.RecvDepth < offer.Credits, offer.RNRRetry == ibv.EndlessRNRRetry)
		},
	} {
		t.Run(name+"/shared queue", func(t *testing.T) { simulate(t, sharedQueue, test) })
		t.Run(name+"/own queues", func(t *testing.T) { simulate(t, ownQueues, test) })
	}
}

func TestSharedQueueDepthFollowsTheTraffic(t *testing.T) {
	simulate(t, sharedQueue, func(t *testing.T, r *rig) {
		c := r.receiver()
		depthAfterLimit := func() int {
			r.pd.onEvent(ibv.Event{Type: ibv.EventSRQLimit})
			c.trickle(1)
			return len(c.queue.posted)
		}
		assert.Equal(t, 32, depthAfterLimit(), "one queue pair can use no more")
		for range 100 {
			r.receiver()
		}
		assert.Equal(t, 52, len(c.queue.posted), "the floors get their part")
		assert.Equal(t, r.size.MaxSRQDepth, depthAfterLimit())
		idle(time.Minute)
		c.trickle(10)
		assert.Equal(t, 52, len(c.queue.posted))
		for range 10 {
			require.NoError(t, c.receive())
		}
		assert.Equal(t, r.size.MaxSRQDepth, len(c.queue.posted), "a long burst does as the event does")
	})
}

func TestShareGrowsOnlyAsFarAsReceivesArePosted(t *testing.T) {
	simulate(t, sharedQueue, func(t *testing.T, r *rig) {
		first, second := r.receiver(), r.receiver()
		assert.Equal(t, []int{16, 4, 36}, []int{first.Share(), second.Share(), len(r.pd.srq.posted)})
		undo := r.spendBudget()
		second.Grow()
		assert.Equal(t, []int{8, 40}, []int{second.Share(), len(r.pd.srq.posted)}, "the rest of a chunk")
		undo()
		second.Grow()
		assert.Equal(t, []int{16, 48}, []int{second.Share(), len(r.pd.srq.posted)})
	})
}

func TestCutShareIsGivenAgainOnlyOnceSettledOrOverdue(t *testing.T) {
	for name, release := range map[string]func([]*receiver){
		"settled": func(holders []*receiver) {
			for _, c := range holders {
				c.Settle(c.Share())
			}
		},
		"overdue": func(holders []*receiver) {
			for range 3 {
				for _, c := range holders {
					c.Grow() // so that they are not idle
				}
				idle(time.Second)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, sharedQueue, func(t *testing.T, r *rig) {
				var holders []*receiver
				for range 5 {
					c := r.receiver()
					c.Grow()
					require.Equal(t, 16, c.Share())
					holders = append(holders, c)
				}
				late := r.receiver()
				late.Grow()
				idle(0)
				late.Grow()
				assert.Equal(t, []int{13, 4}, []int{holders[0].Share(), late.Share()})
				release(holders)
				late.Grow()
				assert.Equal(t, 13, late.Share())
			})
		})
	}
}

func TestIdleSharesGoAtOnceToAPeerThatKeepsAsking(t *testing.T) {
	simulate(t, sharedQueue, func(t *testing.T, r *rig) {
		var c *receiver
		for range 10 {
			c = r.receiver()
			c.Grow()
			idle(0)
		}
		for turns := 0; c.Share() < r.size.Credits; turns++ {
			require.Less(t, turns, 2000)
			c.Grow()
			idle(0)
		}
	})
}

func TestSharedQueueTakesBackUnclaimedReceives(t *testing.T) {
	simulate(t, sharedQueue, func(t *testing.T, r *rig) {
		defer r.spendBudget()()
		arrived := r.pd.srq.posted
		r.pd.srq.posted = nil
		require.NoError(t, r.Receives.Replenish(&r.batch, len(arrived)))
		for _, request := range arrived {
			r.Receives.Discard(&r.batch, request.ID)
		}
		require.NoError(t, r.Receives.Replenish(&r.batch, 0))
		assert.Equal(t, len(arrived), len(r.pd.srq.posted))
	})
}

func TestOwnQueuesFitWhatIsLeftOfTheBudget(t *testing.T) {
	simulate(t, ownQueues, func(t *testing.T, r *rig) {
		roomy := r.Receives.Offer()
		assert.Equal(t, r.size.Credits, roomy.Credits)
		r.Recv.Put(r.get(&r.Recv, 1)...)
		defer r.spendBudget()()
		assert.Equal(t, credits.Min, r.Receives.Offer().Credits)
		_, err := r.Receives.Open(&fakeQueue{}, roomy, &r.batch, nil)
		assert.ErrorIs(t, err, syscall.ENOBUFS)
		assert.Zero(t, r.Recv.Usage().InUse)
	})
}

// An empty SRQ brings no completion on which to try again.
func TestSRQGetsTheBuffersThatReadersFreeDuringARefill(t *testing.T) {
	simulate(t, sharedQueue, func(t *testing.T, r *rig) {
		c := r.receiver()
		defer r.spendBudget()()
		arrived := c.queue.posted
		c.queue.posted = nil
		c.Recycle(c.Take(arrived[0].ID))
		for _, request := range arrived[1:] {
			b := c.Take(request.ID)
			b.SetHolder(&buffers.Holder{Evict: c.evict})
			c.held = append(c.held, b)
		}
		c.queue.onPost = func() {
			r.Recv.Put(c.held...)
			c.held = nil
		}
		require.NoError(t, r.Receives.Replenish(&r.batch, len(arrived)))
		assert.Len(t, c.queue.posted, len(arrived))
	})
}
