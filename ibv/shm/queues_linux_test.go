package shm

import (
	"bytes"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

func TestLayout(t *testing.T) {
	var h header
	assert.Equal(t, []uintptr{0, 128, 256, 264, 268, 384, 512, 640, 768, 896, 1024, 1920, 3968, 12160, 44928, 176128}, []uintptr{
		unsafe.Offsetof(h.cqBell), unsafe.Offsetof(h.controlBell), unsafe.Offsetof(h.floor), unsafe.Offsetof(h.closedListeners),
		unsafe.Offsetof(h.ended), unsafe.Offsetof(h.posted), unsafe.Offsetof(h.starved), unsafe.Offsetof(h.copying), unsafe.Offsetof(h.controlTaken),
		unsafe.Offsetof(h.controlFull), unsafe.Offsetof(h.lent), unsafe.Offsetof(h.handles), unsafe.Offsetof(h.descriptors),
		unsafe.Offsetof(h.control), unsafe.Offsetof(h.slots),
		unsafe.Sizeof(h),
	})
	var m controlMessage
	assert.Equal(t, []uintptr{4, 5, 6, 8, 12, 16, 32, 48, 7, 14, 104, 108}, []uintptr{
		unsafe.Offsetof(m.kind), unsafe.Offsetof(m.rnrRetry), unsafe.Offsetof(m.privateLen), unsafe.Offsetof(m.rnrMicros),
		unsafe.Offsetof(m.sourcePort), unsafe.Offsetof(m.source), unsafe.Offsetof(m.target), unsafe.Offsetof(m.private),
		unsafe.Offsetof(m.verdict), unsafe.Offsetof(m.portTerms), unsafe.Offsetof(m.zone), unsafe.Offsetof(m.targetPort),
	})
	const subject = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	assert.Equal(t, "rnet-shm\x01\x01\x00\x05"+subject+"\x02", string(hello{versions{1, 1}, welcome, 5, token([]byte(subject)), optional}.encode()))
}

func TestGatheredMessagesOfEverySizeArriveIntact(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	random := rand.NewChaCha8([32]byte{})
	for i := range uint64(3 * recvSlots) {
		message := make([]byte, []uint64{2 + i%200, bufferSize - i}[i%2])
		_, _ = random.Read(message)
		id, cut := i%recvSlots, 1+i%uint64(len(message)-1)
		r.server.post(id, 1)
		must(a.qp.PostSend([]ibv.SendRequest{{
			ID: i, Flags: ibv.SendInline | ibv.SendSignaled, List: []ibv.SGE{{Buf: message[:cut]}, {Buf: message[cut:]}},
		}}))
		require.Equal(t, ibv.Completion{ID: i, QP: a.qp.Num()}, r.dialer.await(t, 1)[0])
		require.Equal(t, ibv.Completion{ID: id, QP: b.qp.Num(), Len: uint32(len(message)), Op: ibv.OpRecv}, r.server.await(t, 1)[0])
		require.True(t, bytes.Equal(message, r.server.buffer(id)[:len(message)]))
	}
}

func TestQueuedSendsTakeTurnsWithoutTheSendersHelp(t *testing.T) {
	const senders, each = 256, 8
	r := newRig(t)
	var nums []uint32
	for range senders {
		a, _ := r.connect(endless)
		nums = append(nums, a.qp.Num())
		for i := range each {
			r.dialer.send(a, 0, ibv.SendSignaled, []byte{byte(i)})
		}
	}
	require.Empty(t, r.dialer.pollOnce(), "a queued send completes only once delivered")
	require.EqualValues(t, senders*each, r.dialer.tx.rnrCount.Load())
	for n := 0; n < senders*each; {
		r.server.post(0, 64)
		for _, c := range r.server.await(t, 64) {
			require.Equal(t, nums[n%senders], c.QP)
			require.EqualValues(t, n/senders, r.server.buffer(c.ID)[0])
			n++
		}
	}
	for _, c := range r.dialer.await(t, senders*each) {
		require.NoError(t, c.Err())
	}
}

func TestConcurrentSendersKeepTheirOrder(t *testing.T) {
	const senders, each = 32, 64
	r := newRig(t)
	var dialed []*conn
	for range senders {
		a, _ := r.connect(endless)
		dialed = append(dialed, a)
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	for _, a := range dialed {
		wg.Go(func() {
			for i := range each {
				list := []ibv.SGE{{Buf: bytes.Repeat([]byte{byte(i)}, 1+i*4)}}
				must(a.qp.PostSend([]ibv.SendRequest{{Flags: ibv.SendInline, List: list}}))
			}
		})
	}
	r.server.post(0, 3)
	next := map[uint32]int{}
	for range senders * each {
		c := r.server.await(t, 1)[0]
		require.Equal(t, bytes.Repeat([]byte{byte(next[c.QP])}, 1+next[c.QP]*4), r.server.buffer(c.ID)[:c.Len])
		next[c.QP]++
		r.server.post(c.ID, 1)
	}
}

func TestSendDepthBoundsTheBacklog(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	n, err := a.qp.PostSend(make([]ibv.SendRequest, 65))
	require.Equal(t, 64, n)
	require.ErrorIs(t, err, syscall.ENOMEM)

	require.NoError(t, b.Disconnect())
	got := r.dialer.await(t, 64)
	require.Len(t, a.disconnected, 1, "the event comes before the failure")
	require.Equal(t, ibv.StatusRetryExceeded, got[0].Status)
	require.Equal(t, ibv.StatusFlushed, got[63].Status)
}

func TestRNRRetriesRunOut(t *testing.T) {
	r := newRig(t)
	for _, retries := range []uint8{0, 2} {
		a, _ := r.connect(retries)
		r.dialer.send(a, 0, 0, []byte("x"))
		require.Equal(t, ibv.StatusRNRRetryExceeded, r.dialer.await(t, 1)[0].Status)
	}
}

func TestTooLongMessageFailsBothEnds(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	r.server.post(0, 1)
	r.dialer.send(a, 0, 0, bytes.Repeat([]byte{1}, bufferSize+1))
	require.Equal(t, ibv.StatusRemoteInvalidRequest, r.dialer.await(t, 1)[0].Status)
	require.Equal(t, ibv.StatusLocalLength, r.server.await(t, 1)[0].Status)
	require.Zero(t, r.server.buffer(1)[0])
	for _, c := range []*conn{a, b} {
		q, _ := c.qp.(ibv.QueryableQP)
		require.Equal(t, ibv.StateError, must(q.Query()).State)
	}
	r.carries()
}

func TestSendsToAFlushedQPGiveTheirReceivesBack(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	other, _ := r.connect(endless)
	r.server.post(0, 2)
	r.dialer.send(a, 0, 0, []byte("before"))
	require.NoError(t, b.qp.Flush())
	for range 5 {
		r.dialer.send(a, 0, 0, []byte("after"))
	}
	r.dialer.send(other, 0, 0, []byte("other"))
	got := r.server.await(t, 2)
	require.Equal(t, "before", string(r.server.buffer(got[0].ID)[:got[0].Len]))
	require.Equal(t, "other", string(r.server.buffer(got[1].ID)[:got[1].Len]))
}

func TestClosedSRQWithdrawsItsReceives(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	r.server.post(0, 8)
	r.dialer.send(a, 0, 0, []byte("the sender now knows of all eight"))
	require.NoError(t, b.qp.Close())
	require.NoError(t, r.server.srq.Close())
	r.dialer.send(a, 0, 0, bytes.Repeat([]byte{1}, 1000))
	require.Zero(t, r.server.buffer(1)[0])

	r.server.srq = must(r.server.pd.CreateSRQ(ibv.SRQConfig{Depth: 1}))
	r.carries()
}

func TestWaitSeesWhatCameBeforeIt(t *testing.T) {
	r := newRig(t)
	a, b := r.connect(endless)
	r.server.post(0, 2)
	done := make(chan error)
	wait := func() { go func() { done <- r.server.cq.Wait() }() }

	r.dialer.send(a, 0, 0, []byte("unarmed"))
	require.Zero(t, r.server.own.cqBell.rings.Load())
	require.NoError(t, r.server.cq.Arm())
	r.dialer.send(a, 0, 0, []byte("armed"))
	wait()
	require.NoError(t, receiveFrom(t, done))

	r.server.cq.Wake()
	wait()
	require.NoError(t, receiveFrom(t, done))

	wait()
	b.close()
	require.NoError(t, r.server.cq.Close())
	if err := receiveFrom(t, done); err != nil {
		require.ErrorIs(t, err, net.ErrClosed)
	}
	require.ErrorIs(t, r.server.cq.Wait(), net.ErrClosed)
}

func TestPeerStoppedInARingHidesNoSendCompletion(t *testing.T) {
	r := newRig(t)
	a, _ := r.connect(endless)
	r.server.post(0, 1)
	require.NoError(t, r.dialer.cq.Arm())
	require.True(t, r.server.peerCQ.state.claim(), "the first step of a ring")

	r.dialer.send(a, 0, ibv.SendSignaled, []byte("x"))
	done := make(chan error, 1)
	go func() { done <- r.dialer.cq.Wait() }()
	require.NoError(t, receiveFrom(t, done))
	require.Len(t, r.dialer.pollOnce(), 1)
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	r := newRig(t)
	a, _ := r.connect(endless)
	got, message := make([]ibv.Completion, 4), make([]byte, 2048)
	require.Zero(t, testing.AllocsPerRun(200, func() {
		for _, size := range [...]int{64, 2048} {
			r.server.post(0, 1)
			for _, s := range [...]*side{r.dialer, r.server} {
				must(0, s.cq.Arm())
			}
			r.dialer.send(a, 0, ibv.SendSignaled, message[:size])
			for _, s := range [...]*side{r.dialer, r.server} {
				must(0, s.cq.Wait())
				if must(s.cq.Poll(got)) != 1 {
					t.Error("no completion")
				}
			}
		}
	}))
}

func TestArenaIsBoundedReusedAndZeroed(t *testing.T) {
	r := newRig(t)
	r.prepare()
	pd, quarter := r.dialer.pd, (maxArenaSize-recvSlots*bufferSize)/4
	var regions []ibv.MR
	for range 4 {
		mr := must(pd.AllocMR(quarter, ibv.AccessLocalWrite))
		mr.Bytes()[0] = 1
		regions = append(regions, mr)
	}
	_, err := pd.AllocMR(1, ibv.AccessLocalWrite)
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.NoError(t, must(pd.AllocMR(1, 0)).Close(), "private memory is apart")
	for _, i := range []int{2, 0, 3, 1} {
		require.NoError(t, regions[i].Close())
	}
	whole := must(pd.AllocMR(4*quarter, ibv.AccessLocalWrite))
	require.Zero(t, whole.Bytes()[quarter])
	require.NoError(t, whole.Close())
}

func TestDeregisteredMemoryOutlivesTheLink(t *testing.T) {
	e := resolve(t, newProvider(), listen(t, anyLoopback, ibv.ListenOptions{}).Addr())
	l, _ := e.Device().(*link)
	pd := must(l.AllocPD())
	mr := must(pd.AllocMR(1, ibv.AccessLocalWrite))
	mr.Bytes()[0] = 7
	require.NoError(t, mr.Deregister())
	require.NoError(t, pd.Close())
	require.NoError(t, e.Close())
	eventually(t, func() bool { return l.resourceRefs.Load() == 1 })
	require.EqualValues(t, 7, mr.Bytes()[0])
	require.NoError(t, mr.Close())
}

// BenchmarkPostAndPoll has both ends on one core, so no cache line moves.
func BenchmarkPostAndPoll(b *testing.B) {
	r := newRig(b)
	a, _ := r.connect(endless)
	r.server.post(0, 16)
	got, message, sent := make([]ibv.Completion, 32), make([]byte, 16+64), uint64(0)
	for b.Loop() {
		sent++
		r.dialer.send(a, 0, signalEvery16(sent), message)
		if sent%16 == 0 {
			must(r.dialer.cq.Poll(got))
			r.server.post(0, uint64(must(r.server.cq.Poll(got))))
		}
	}
}
