package stream

import (
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/stats"
)

const receiveSize = 32 << 10

// A receiverTest plays a receiver's peer, queue pair and program. Its pool has one
// chunk of buffers, and lends one at a time.
type receiverTest struct {
	receiver
	t       *testing.T
	pools   *buffers.Pools
	budgets *buffers.Unread
	counts  stats.Counters
	// keeps is the answer to Keep.
	keeps bool
	// arrived and wanted are the offsets of the next byte to arrive, and to be read.
	arrived, wanted int
}

// testReceiver ends with a close, which must give everything back.
func testReceiver(t *testing.T, readBuffer int, unreadLimit int64, test func(*receiverTest)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		addr := netip.MustParseAddrPort("10.0.0.1:1")
		endpoint, err := ibvtest.NewFabric(t, ibvtest.Config{}).Host(addr.Addr()).Resolve(t.Context(), addr, ibv.DialOptions{})
		require.NoError(t, err)
		pd, err := endpoint.Device().AllocPD()
		require.NoError(t, err)
		pools := buffers.NewPools(&sizing.Sizes{Segment: receiveSize, Spare: 4}, buffers.NewPinned(sizing.ChunkBuffers*receiveSize), func() {})
		require.NoError(t, pools.Open(pd, nil))
		t.Cleanup(func() { pools.Close(); _, _ = pd.Close(), endpoint.Close() })

		tc := &receiverTest{t: t, pools: pools, budgets: buffers.NewUnread(unreadLimit)}
		tc.init(&Setup{Unread: tc.budgets, ReadBuffer: readBuffer}, &tc.counts, func() {
			before := tc.counts.BytesSpilled
			tc.spill()
			require.Greater(t, tc.counts.BytesSpilled, before, "only a holder is evicted")
		})
		tc.pool, tc.window.timer.fire = &pools.Recv, func() {}
		tc.advertise()
		test(tc)
		tc.close()
		tc.wantKept("closed", 0)
		tc.wantBudgets("closed", 0, 0)
		require.Zero(t, tc.budgets.Blocks.Used(), "closed")
	})
}

func (tc *receiverTest) Keep(*buffers.Buffer) bool { return tc.keeps }

// advertise stands for any message to the peer.
func (tc *receiverTest) advertise() { tc.window.Advertise(tc.window.offer()) }

// take has one message arrive, and uses its buffer again unless that is kept.
func (tc *receiverTest) take(n int, blocked bool) error {
	b, err := tc.pool.Get()
	require.NoError(tc.t, err)
	copy(b.Buf, bytesAt(tc.arrived, n))
	kept, err := tc.takeData(b.Buf[:n], blocked, b, tc)
	if !kept {
		clear(b.Buf)
		tc.pool.Put(b)
	}
	if err == nil {
		tc.arrived += n
	}
	return err
}

// arrive has each size arrive, in as few messages as hold it.
func (tc *receiverTest) arrive(sizes ...int) {
	tc.t.Helper()
	for _, n := range sizes {
		for ; n > 0; n -= receiveSize {
			require.NoError(tc.t, tc.take(min(n, receiveSize), false))
		}
	}
}

// reclaim has the pool evict its holders, and reports whether that freed every buffer.
func (tc *receiverTest) reclaim() bool {
	queue, err := tc.pools.Receives.Open(nil, buffers.Offer{RecvDepth: sizing.ChunkBuffers}, nil, nil)
	if err == nil {
		queue.Close()
	}
	return err == nil
}

func (tc *receiverTest) readInto(p []byte) int {
	var mu sync.Mutex
	mu.Lock()
	return tc.copyOut(p, &mu, new(progress.Poller))
}

// wantRead wants one copy into room bytes to give the next n.
func (tc *receiverTest) wantRead(why string, room, n int) {
	tc.t.Helper()
	p := make([]byte, room)
	require.Equal(tc.t, n, tc.readInto(p), why)
	require.True(tc.t, slices.Equal(bytesAt(tc.wanted, n), p[:n]), "wrong bytes: %s", why)
	tc.wanted += n
}

func (tc *receiverTest) read(n int) {
	tc.t.Helper()
	for ; n > 0; n -= receiveSize {
		tc.wantRead("they have arrived", min(n, receiveSize), min(n, receiveSize))
	}
}

func (tc *receiverTest) wantKept(why string, want int) {
	tc.t.Helper()
	require.Equal(tc.t, want, tc.pool.Usage().InUse/receiveSize, "buffers kept: %s", why)
}

// wantUpdate wants an update to be due, and sends it. It gives the peer room bytes.
func (tc *receiverTest) wantUpdate(why string, room int) {
	tc.t.Helper()
	require.True(tc.t, tc.window.updateDue(), why)
	tc.advertise()
	require.Equal(tc.t, room, tc.window.Promised(), why)
}

func (tc *receiverTest) wantIdle(why string) {
	tc.t.Helper()
	require.False(tc.t, tc.window.updateDue(), why)
}

// wantBudgets counts in first windows.
func (tc *receiverTest) wantBudgets(why string, grown, stalled int64) {
	tc.t.Helper()
	require.Equal(tc.t, []int64{grown * firstWindow, stalled * firstWindow}, []int64{tc.budgets.Grown.Used(), tc.budgets.Stalled.Used()}, why)
}

// wantReview wants a review to be due after wait, and runs it.
func (tc *receiverTest) wantReview(why string, wait time.Duration, retract bool) {
	tc.t.Helper()
	require.Equal(tc.t, wait, time.Until(tc.window.timer.when), why)
	time.Sleep(wait)
	require.True(tc.t, tc.window.timer.due(), why)
	require.Equal(tc.t, retract, tc.window.review(), why)
}

// grow makes the window four first ones, all of it promised.
func (tc *receiverTest) grow() {
	tc.t.Helper()
	tc.reading = true
	tc.arrive(firstWindow)
	tc.reading = false
	tc.read(firstWindow)
	tc.wantUpdate("the window has grown", 4*firstWindow)
}

func TestReceiverKeepsLongMessagesAndCopiesShortOnes(t *testing.T) {
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		tc.arrive(keepThreshold)
		tc.wantKept("the queue cannot spare it", 0)
		tc.keeps = true
		tc.arrive(keepThreshold - 1)
		tc.wantKept("a copy is cheaper", 0)
		tc.arrive(keepThreshold, 5, 3*unlockedCopy)
		tc.wantKept("both long ones", 2)
		tc.wantRead("a read crosses pieces in order", 3*keepThreshold-2, 3*keepThreshold-2)
		tc.wantKept("a byte of the first is unread", 2)
		tc.wantRead("the next goes on from there", 6+unlockedCopy, 6+unlockedCopy)
		tc.wantKept("the first is read", 1)
		tc.wantRead("only what has arrived", receiveSize, 2*unlockedCopy)
		tc.wantKept("all is read", 0)
		tc.wantRead("nothing waits", 1, 0)
		require.Equal(tc.t, stats.Counters{BytesReceived: uint64(tc.arrived), SegmentsReceived: 5}, tc.counts)
	})
}

func TestReceiverHoldsLittleMoreThanItsBytes(t *testing.T) {
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		tc.arrive(slices.Repeat([]int{100}, 200)...)
		require.Less(tc.t, len(tc.inbox.pieces), 12, "small messages share blocks")
		require.InDelta(tc.t, 20000, tc.budgets.Blocks.Used(), 10000, "which the budget counts")
		tc.read(20000 - 1)
		require.Zero(tc.t, tc.budgets.Blocks.Used(), "the last byte keeps no large block")
		tc.read(1)
		tc.keeps = true
		tc.arrive(keepThreshold)
		for range 100 {
			tc.arrive(keepThreshold)
			tc.read(keepThreshold)
		}
		require.Less(tc.t, cap(tc.inbox.pieces), 32, "an inbox that never empties uses its places again")
	})
}

func TestReceiverGivesBuffersBackToAPoolThatNeedsThem(t *testing.T) {
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		tc.keeps = true
		tc.arrive(1, 2000, 2, 3000)
		tc.read(501)
		require.True(tc.t, tc.reclaim())
		require.EqualValues(tc.t, 4500, tc.counts.BytesSpilled, "only unread bytes of buffers count")
		tc.arrive(receiveSize)
		tc.read(4502 + unlockedCopy)
		require.True(tc.t, tc.reclaim(), "a long copy leaves its buffer to be found")
		tc.read(receiveSize - unlockedCopy)
	})
}

func TestReceiverLendsItsFirstPiece(t *testing.T) {
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		tc.keeps = true
		tc.arrive(2000, 3*receiveSize)
		require.True(tc.t, tc.lendFirst())
		p := tc.inbox.pop()
		require.False(tc.t, tc.lendFirst(), "the pool lends no more")
		require.False(tc.t, tc.reclaim(), "a loan is not evicted")
		tc.end()
		tc.wantKept("nor moved by the end", 1)
		tc.putBack(p, 500)
		tc.consumed(500)
		tc.wanted += 500
		tc.wantKept("until it is back", 0)
		tc.read(1500 + 3*receiveSize)
	})
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		tc.keeps = true
		tc.arrive(2000, 3*receiveSize)
		require.True(tc.t, tc.lendFirst())
		p := tc.inbox.pop()
		tc.wanted += 2000
		tc.wantRead("with no loan to be had, a copy holds the lock and so is bounded", 3*receiveSize, maxLockedCopy)
		tc.close()
		tc.putBack(p, 1)
		tc.wantKept("a loan that outlives the close is freed", 0)
	})
}

func TestReceiverLosesNothingToMemoryThatFaults(t *testing.T) {
	for _, n := range []int{1, unlockedCopy} {
		testReceiver(t, 0, 0, func(tc *receiverTest) {
			tc.keeps = true
			tc.arrive(n)
			require.Zero(tc.t, tc.readInto(unmapped(n)))
			tc.wantRead("the bytes are still there", n, n)
		})
	}
}

func TestReceiverOpensItsWindowInLargeSteps(t *testing.T) {
	const size = 8 << 10
	testReceiver(t, size, 0, func(tc *receiverTest) {
		tc.arrive(size - 1)
		tc.read(size/2 - 1)
		tc.wantIdle("under half has been read")
		tc.read(1)
		tc.wantUpdate("half has", size/2+1)
		require.ErrorContains(tc.t, tc.take(size/2+2, false), "4098, over the limit of 4097")
		tc.arrive(size/2 + 1)
		tc.read(size/4 - 1)
		tc.wantIdle("the peer is at the limit, but under a quarter has been read")
		tc.read(1)
		tc.wantUpdate("a quarter is enough for it, and a fixed window has not grown", size/4)
		tc.wantRead("the overrun left nothing", size, size-size/4)
	})
	testReceiver(t, 1, 0, func(tc *receiverTest) {
		require.Equal(tc.t, minWindow, tc.window.Promised(), "no window is smaller")
	})
}

func TestReceiverNarrowsItsWindowWhileUnreadBytesAreOverTheLimit(t *testing.T) {
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		others := int(tc.budgets.Blocks.Limit())
		tc.budgets.Blocks.Charge(others)
		tc.arrive(firstWindow)
		tc.read(firstWindow)
		tc.wantUpdate("it neither grows nor reopens in full", narrowWindow)
		tc.budgets.Blocks.Give(others)
		tc.wantUpdate("others have read theirs", firstWindow)
	})
}

func TestReceiverGrowsForAReaderThatKeepsUp(t *testing.T) {
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		tc.reading = true
		require.NoError(tc.t, tc.take(1, true))
		tc.arrive(firstWindow - 2)
		tc.read(firstWindow - 1)
		tc.wantUpdate("a stall is not believed before half of the window has come", firstWindow)
		require.NoError(tc.t, tc.take(1, true))
		tc.read(1)
		tc.wantUpdate("now it is", 4*firstWindow)
		tc.arrive(4 * firstWindow)
		tc.read(2*firstWindow - 1)
		tc.wantBudgets("the reader is over half behind", 3, 0)
		tc.read(2*firstWindow + 1)
		tc.wantUpdate("it has caught up", maxWindow)
		tc.wantBudgets("all but the first window is paid for", 15, 0)
		require.False(tc.t, tc.window.mayGrow())
	})
	testReceiver(t, 0, 4*firstWindow, func(tc *receiverTest) {
		tc.reading = true
		tc.arrive(firstWindow)
		tc.read(firstWindow)
		tc.wantUpdate("the budget has only enough to double it", 2*firstWindow)
	})
}

func TestReceiverGrowsForAReaderThatIsAway(t *testing.T) {
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		tc.arrive(firstWindow - 1)
		tc.wantIdle("the peer has room")
		tc.arrive(1)
		tc.wantUpdate("it would wait for a Read that is not under way", 3*firstWindow)
		tc.wantBudgets("budget is plentiful", 3, 0)
	})
	testReceiver(t, 0, 6*firstWindow, func(tc *receiverTest) {
		tc.budgets.Grown.Charge(firstWindow)
		defer tc.budgets.Grown.Give(firstWindow)
		tc.arrive(firstWindow)
		tc.read(1)
		tc.wantReview("the peer waits", reviewPeriod, false)
		tc.wantIdle("half of the budget is for readers, and this one has not stopped")
		tc.budgets.Stalled.Charge(3 * firstWindow)
		tc.wantReview("the peer still waits", reviewPeriod, false)
		tc.wantIdle("it has stopped, but so have others")
		tc.budgets.Stalled.Give(3 * firstWindow)
		tc.wantReview("a refused window asks less often", refusedPeriod, false)
		tc.wantUpdate("there is budget now", 3*firstWindow+1)
		tc.wantBudgets("that for stalled readers", 1, 3)
		tc.wantReview("it has been idle for a period, and that budget is short", reviewPeriod, true)
	})
}

func TestReceiverRetractsAnIdleWindow(t *testing.T) {
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		tc.grow()
		for range idleReviews {
			tc.wantReview("a pause is not idleness", reviewPeriod, false)
		}
		tc.arrive(2 * firstWindow)
		tc.read(2 * firstWindow)
		tc.wantUpdate("half has been used", 4*firstWindow)
		for range idleReviews {
			tc.wantReview("so the count starts again", reviewPeriod, false)
			tc.arrive(1)
			tc.read(1)
		}
		tc.wantReview("a trickle is idle", reviewPeriod, true)
		require.Equal(tc.t, firstWindow, tc.window.Promised())
		require.Greater(tc.t, tc.budgets.Grown.Used(), int64(2*firstWindow), "the budget waits for the answer")
		tc.arrive(firstWindow + 1)
		tc.read(firstWindow + 1)
	})
	testReceiver(t, 0, 10*firstWindow, func(tc *receiverTest) {
		tc.grow()
		tc.wantReview("the window is new", reviewPeriod, false)
		tc.wantReview("one idle review is enough with half of the budget taken", reviewPeriod, true)
		tc.grow()
		tc.wantReview("it has grown again", reviewPeriod, false)
		tc.wantReview("a second retraction waits for the answer to the first", reviewPeriod, false)
		tc.window.retracted()
		tc.wantReview("that has come", reviewPeriod, true)
		tc.window.retracted()
		tc.wantBudgets("the peer has answered", 0, 0)
		require.False(tc.t, tc.window.timer.pending(), "a first window needs no review")
		require.Equal(tc.t, firstWindow, tc.window.Expected(), "the peer is held to its answer")
	})
}

func TestReceiverKeepsOnlyTheBudgetThatItsInflowNeeds(t *testing.T) {
	for name, finish := range map[string]func(*receiver){"FIN": (*receiver).takeFin, "end": (*receiver).end} {
		t.Run(name, func(t *testing.T) {
			testReceiver(t, 0, 0, func(tc *receiverTest) {
				tc.grow()
				tc.window.stop(inflowDraining)
				tc.wantBudgets("what was promised may be on its way", 3, 0)
				tc.arrive(4 * firstWindow)
				tc.read(firstWindow)
				tc.wantIdle("a draining window asks for no more")
				tc.wantBudgets("and does not grow", 3, 0)
				require.False(tc.t, tc.window.timer.pending(), "or review")
				finish(&tc.receiver)
				require.Equal(tc.t, name == "FIN", tc.finReceived)
				tc.wantBudgets("only unread bytes count now", 2, 0)
				tc.window.stop(inflowDraining)
				tc.read(firstWindow)
				tc.wantBudgets("each read gives some back, and an inflow never moves back", 1, 0)
				tc.wantIdle("nothing more can come")
			})
		})
	}
}

func TestReceiverCloseDropsWhatIsUnread(t *testing.T) {
	testReceiver(t, 0, 0, func(tc *receiverTest) {
		tc.grow()
		tc.arrive(2 * firstWindow)
		tc.keeps = true
		tc.arrive(receiveSize)
		require.True(tc.t, tc.close(), "bytes were unread")
		tc.wantBudgets("nobody will read", 0, 0)
		tc.arrive(1, receiveSize)
		tc.wantKept("later bytes are dropped too", 0)
		tc.wantRead("all of them", 1, 0)
		tc.arrive(tc.window.Promised())
		require.Error(tc.t, tc.take(1, false), "but the window still binds")
	})
}

func TestReceiverGivesUnconsumedBytesAgain(t *testing.T) {
	testReceiver(t, minWindow, 0, func(tc *receiverTest) {
		unconsume := func(n int) {
			tc.wanted -= n
			tc.unconsume(bytesAt(tc.wanted, n))
		}
		tc.arrive(minWindow)
		tc.read(minWindow / 2)
		tc.wantUpdate("half has been read", minWindow/2)
		unconsume(minWindow / 2)
		require.Equal(tc.t, minWindow, tc.unread())
		tc.wantRead("they come before the others", minWindow/2+1, minWindow/2+1)
		tc.wantIdle("they have opened the window once")
		tc.read(minWindow/2 - 1)
		tc.wantUpdate("the others do", minWindow)
		unconsume(1)
		require.False(tc.t, tc.close(), "a byte that was read is no reason for a reset")
	})
}
