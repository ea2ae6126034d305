package buffers_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/stats"
)

func TestBudgetRefusesWhatDoesNotFit(t *testing.T) {
	b := &buffers.NewUnread(200).Grown
	assert.False(t, b.TakeWithin(51, 50))
	assert.True(t, b.Take(50))
	assert.False(t, b.HalfTaken())
	assert.False(t, b.Take(51))
	assert.True(t, b.Take(50))
	assert.True(t, b.HalfTaken() && b.Spent())
	b.Charge(10)
	assert.True(t, b.Take(0), "nothing always fits")
	b.Give(30)
	assert.EqualValues(t, 20, b.Left())
}

func TestAdmissionLeavesRoomForWhatIsShared(t *testing.T) {
	pinned := buffers.NewPinned(64 << 10)
	require.NoError(t, pinned.Admit(56<<10))
	assert.ErrorIs(t, pinned.Admit(1), syscall.ENOBUFS)
	require.NoError(t, pinned.Pin(60<<10))
	assert.ErrorContains(t, pinned.Pin(5<<10), "60 KiB of 64 in use, 5 more needed")
}

func TestBlocksAreAtMostAnEighthTooLarge(t *testing.T) {
	for size := 1; size < 2*buffers.MaxBlock; size += 61 {
		b := buffers.GetBlock(size)
		require.GreaterOrEqual(t, len(b.Bytes), min(size, buffers.MaxBlock))
		require.LessOrEqual(t, len(b.Bytes), max(size+size/8, 512))
		b.Free()
	}
}

func TestPoolGrowsByChunksAndShrinksToWhatIsUsed(t *testing.T) {
	simulate(t, ownQueues, func(t *testing.T, r *rig) {
		got := r.get(&r.Recv, 2*chunk+1)
		assert.Equal(t, stats.Usage{Bytes: 3 * chunk * segment, InUse: len(got) * segment}, r.Recv.Usage())
		r.Recv.Put(got[1:]...)
		idle(time.Second)
		assert.EqualValues(t, 3*chunk*segment, r.pinned.Used(), "all were used in the last period")
		idle(time.Minute)
		assert.EqualValues(t, chunk*segment, r.pinned.Used())
		r.Recv.Put(got[0])
		idle(time.Minute)
		assert.Zero(t, r.pd.mapped.Load())
	})
}

func TestPoolSaysWhyItCannotGrow(t *testing.T) {
	simulate(t, ownQueues, func(t *testing.T, r *rig) {
		r.pd.err = syscall.ENOMEM
		assert.ErrorIs(t, r.Send.Reserve(), syscall.ENOMEM)
		defer r.spendBudget()()
		assert.ErrorIs(t, r.Send.Reserve(), syscall.ENOBUFS)
	})
}

func TestLoansAreFewAndOutliveClose(t *testing.T) {
	simulate(t, ownQueues, func(t *testing.T, r *rig) {
		got := r.get(&r.Recv, 2*chunk)
		require.True(t, r.Recv.Lend(got[0]) && r.Recv.Lend(got[1]))
		require.False(t, r.Recv.Lend(got[2]), "past a quarter of Spare")
		r.Recv.EndLoan(got[1])
		require.True(t, r.Recv.Lend(got[2]))
		r.afterClose = func() {
			r.Recv.EndLoan(got[0])
			assert.EqualValues(t, 1, r.pd.mapped.Load(), "the chunk that is still on loan")
			r.Recv.EndLoan(got[2])
		}
	})
}

// queue adds a writer to the queue of a send pool that has run out.
func (r *rig) queue() chan *buffers.Buffer {
	offers := make(chan *buffers.Buffer, 2)
	b, stuck := r.Send.TakeOrQueue(func(b *buffers.Buffer) { offers <- b })
	require.Nil(r.t, b)
	require.False(r.t, stuck)
	return offers
}

func TestSendBuffersGoToTheWriterThatWaitedLongest(t *testing.T) {
	simulate(t, ownQueues, func(t *testing.T, r *rig) {
		got := r.get(&r.Send.Pool, r.size.SendBuffers)
		for i, offers := range []chan *buffers.Buffer{r.queue(), r.queue(), r.queue(), r.queue()} {
			idle(150 * time.Millisecond) // slow, but never stuck
			r.Send.Put(got[i])
			assert.Nil(t, r.Send.Take(), "a newcomer got ahead")
			assert.Same(t, got[i], <-offers)
		}
	})
}

func TestSendPoolIsStuckUntilABufferComesBack(t *testing.T) {
	simulate(t, ownQueues, func(t *testing.T, r *rig) {
		got := r.get(&r.Send.Pool, r.size.SendBuffers)
		first, second := r.queue(), r.queue()
		idle(time.Second)
		require.Equal(t, []int{1, 1}, []int{len(first), len(second)})
		assert.Nil(t, <-first)
		_, stuck := r.Send.TakeOrQueue(nil)
		assert.True(t, stuck)
		r.Send.Put(got[0])
		assert.Same(t, got[0], r.Send.Take())
		r.queue()
	})
}

func TestSharedSendBufferIsFreeOnceBothOwnersLetGo(t *testing.T) {
	simulate(t, ownQueues, func(t *testing.T, r *rig) {
		b := r.get(&r.Send.Pool, r.size.SendBuffers)[0]
		for _, owners := range [][2]func(*buffers.Buffer){{r.Send.Put, r.Send.Unshare}, {r.Send.Unshare, r.Send.Put}} {
			require.True(t, r.Send.Share(b))
			owners[0](b)
			assert.Nil(t, r.Send.Take())
			owners[1](b)
			assert.Same(t, b, r.Send.Take())
		}
	})
}

func TestSharedSendBufferOutlivesItsPool(t *testing.T) {
	simulate(t, ownQueues, func(t *testing.T, r *rig) {
		b := r.get(&r.Send.Pool, 1)[0]
		require.True(t, r.Send.Share(b))
		r.Send.Put(b)
		r.afterClose = func() {
			assert.EqualValues(t, 1, r.pd.mapped.Load())
			r.Send.Unshare(b)
		}
	})
}
