//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"runtime/debug"
	"slices"
	"syscall"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/ccall"
)

// A fakeDriver stands behind a queue's entry point, and is called through C.
type fakeDriver struct {
	room, doorbells int
	refusal         syscall.Errno
	ids             []uint64
	lists           [][]abi.SGE
	sends           []abi.SendWR
	// heads are the lists' first entries, read whatever the count says.
	heads []abi.SGE
	// inline is what irdma before rdma-core 44 would send of each inline request.
	inline [][]byte
	qp     abi.QP
}

var (
	driver *fakeDriver

	// Both kinds of request begin alike. Callbacks are never freed, so there is one.
	fakePost = purego.NewCallback(func(isSend, first, refused uintptr) uintptr {
		driver.doorbells++
		for next := first; next != 0; next = at[abi.RecvWR](next).Next {
			if len(driver.ids) == driver.room {
				*at[uintptr](refused) = next
				return uintptr(driver.refusal)
			}
			wr := at[abi.RecvWR](next)
			driver.ids = append(driver.ids, wr.ID)
			driver.lists = append(driver.lists, slices.Clone(unsafe.Slice(at[abi.SGE](wr.List), wr.Count)))
			driver.heads = append(driver.heads, *at[abi.SGE](wr.List))
			if isSend != 0 {
				driver.sends = append(driver.sends, *at[abi.SendWR](next))
				if head := at[abi.SGE](wr.List); at[abi.SendWR](next).Flags&abi.IBV_SEND_INLINE != 0 {
					driver.inline = append(driver.inline, slices.Clone(unsafe.Slice(at[byte](head.Addr), head.Len)))
				}
			}
		}
		return 0
	})
)

func fakeQueues(t *testing.T, room int) (send, recv *workQueue) {
	require.NoError(t, mapScratch())
	driver = &fakeDriver{room: room, refusal: syscall.ENOMEM}
	return &workQueue{post: ccall.Plain(fakePost, 1, 0, 0), maxSGE: 3, maxReadSGE: 1, maxInline: 8}, &workQueue{post: ccall.Plain(fakePost, 0, 0, 0)}
}

// heapBytes stays put, as whatever passes through the contract's interfaces does.
var heapBytes = make([]byte, 1024)

func piece(i int) ibv.SGE { return ibv.SGE{Buf: heapBytes[i : i+8], Key: uint32(i)} }

func rawPiece(i int) abi.SGE {
	return abi.SGE{Addr: uintptr(unsafe.Pointer(&heapBytes[i])), Len: 8, Key: uint32(i)}
}

func TestLongBatchesKeepOrderAndCount(t *testing.T) {
	const total = 2*scratchRequests + 9
	var sends []ibv.SendRequest
	var recvs []ibv.RecvRequest
	for i := range total {
		sends = append(sends, ibv.SendRequest{ID: uint64(i), List: []ibv.SGE{piece(i), piece(i + 1), piece(i + 2)}})
		recvs = append(recvs, ibv.RecvRequest{ID: uint64(i), SGE: piece(i)})
	}
	for _, room := range []int{0, 1, scratchRequests, scratchRequests + 1, total - 1, total} {
		check := func(posted int, err error, listLen int) {
			require.Equal(t, room, posted)
			if room < total {
				require.ErrorIs(t, err, syscall.ENOMEM)
			} else {
				require.NoError(t, err)
			}
			require.Len(t, driver.ids, room)
			for i, id := range driver.ids {
				require.EqualValues(t, i, id)
				require.Equal(t, []abi.SGE{rawPiece(i), rawPiece(i + 1), rawPiece(i + 2)}[:listLen], driver.lists[i])
			}
		}
		send, _ := fakeQueues(t, room)
		posted, err := send.postSend(sends)
		check(posted, err, 3)
		_, recv := fakeQueues(t, room)
		posted, err = recv.postRecv(recvs)
		check(posted, err, 1)
	}
}

func TestBadRequestEndsTheBatch(t *testing.T) {
	good := ibv.SendRequest{List: []ibv.SGE{piece(0)}}
	for name, bad := range map[string]ibv.SendRequest{
		"empty buffer":    {List: []ibv.SGE{{}}},
		"long list":       {List: slices.Repeat(good.List, 4)},
		"long inline":     {Flags: ibv.SendInline, List: slices.Repeat(good.List, 2)},
		"probe with data": {Op: ibv.OpProbe, List: good.List},
		"one-sided":       {Op: ibv.OpRead, List: good.List},
	} {
		send, _ := fakeQueues(t, 10)
		posted, err := send.postSend([]ibv.SendRequest{good, good, bad, good})
		require.ErrorIs(t, err, syscall.EINVAL, name)
		assert.Equal(t, 2, posted, name)
		assert.Len(t, driver.ids, 2, name)
		assert.Equal(t, 1, driver.doorbells, name)

		posted, err = send.postSend([]ibv.SendRequest{bad})
		require.ErrorIs(t, err, syscall.EINVAL, name)
		assert.Zero(t, posted, name)
	}
	_, recv := fakeQueues(t, 10)
	posted, err := recv.postRecv([]ibv.RecvRequest{{SGE: piece(0)}, {}, {SGE: piece(0)}})
	require.ErrorIs(t, err, syscall.EINVAL)
	assert.Equal(t, 1, posted)
}

func TestLoneRequestIsPostedAsInABatch(t *testing.T) {
	one, two, long := []ibv.SGE{piece(0)}, []ibv.SGE{piece(8), piece(16)}, []ibv.SGE{{Buf: heapBytes[:9]}}
	sends := []ibv.SendRequest{
		{ID: 1, List: two, Flags: ibv.SendSignaled}, {ID: 2, List: one, Flags: ibv.SendInline | ibv.SendFence},
		{ID: 3, List: long}, {ID: 4}, {ID: 5, List: long, Flags: ibv.SendInline}, {ID: 6, List: one},
	}
	recvs := []ibv.RecvRequest{{ID: 7, SGE: piece(1)}, {ID: 8}, {ID: 9, SGE: piece(2)}}
	for _, room := range []int{0, 10} {
		for _, maxSGE := range []int{1, 2} {
			var seen [2][]any
			for way := range seen {
				send, recv := fakeQueues(t, room)
				send.maxSGE = maxSGE
				postSend, postRecv := send.postSend, recv.postRecv
				if way == 1 {
					postSend, postRecv = send.postSendBatch, recv.postRecvBatch
				}
				note := func(posted int, err error) { seen[way] = append(seen[way], posted, err) }
				for i := range sends {
					note(postSend(sends[i : i+1]))
				}
				for i := range recvs {
					note(postRecv(recvs[i : i+1]))
				}
				for i := range driver.sends {
					driver.sends[i].List = 0
				}
				seen[way] = append(seen[way], driver.ids, driver.lists, driver.sends)
			}
			assert.Equal(t, seen[1], seen[0])
		}
	}
}

var completionsLeft uintptr

// fakePoll has as many completions as its handle points to. It fills every field.
var fakePoll = purego.NewCallback(func(left, want, into uintptr) uintptr {
	got := min(*at[uintptr](left), want)
	for i := range got {
		wc := &unsafe.Slice(at[abi.WC](into), want)[i]
		*at[uintptr](left)--
		*wc = abi.WC{ID: uint64(*at[uintptr](left)), QP: 1, Len: 2, Immediate: 3 << 24, VendorErr: 4}
		wc.Opcode = []uint32{abi.IBV_WC_RECV, abi.IBV_WC_RECV_RDMA_WITH_IMM, abi.IBV_WC_RDMA_READ, abi.IBV_WC_RECV}[wc.ID%4]
		if wc.ID%4 == 3 {
			wc.Status = uint32(ibv.StatusFlushed)
		}
	}
	return got
})

func TestLongPollTakesOnlyDefinedFields(t *testing.T) {
	const total = 2*pollBatch + 3
	completionsLeft = total
	cq := &completionQueue{poll: ccall.Plain(fakePoll, addrOf(&completionsLeft), 0, 0)}
	into := slices.Repeat([]ibv.Completion{{Len: 9, Immediate: 9, VendorErr: 9, Op: ibv.OpWrite}}, total+1)
	n, err := cq.Poll(into)
	require.NoError(t, err)
	require.Equal(t, total, n)
	for i, got := range into[:n] {
		id := uint64(total - 1 - i)
		want := []ibv.Completion{
			{Op: ibv.OpRecv, Len: 2}, {Op: ibv.OpRecvImmediate, Len: 2, Immediate: 3}, {Op: ibv.OpRead}, {Status: ibv.StatusFlushed, VendorErr: 4},
		}[id%4]
		want.ID, want.QP = id, 1
		require.Equal(t, want, got)
	}
}

func TestEmptyListPointsAtABlankEntry(t *testing.T) {
	send, _ := fakeQueues(t, 10)
	data, probe := ibv.SendRequest{List: []ibv.SGE{piece(1)}}, ibv.SendRequest{Op: ibv.OpProbe}
	for _, batch := range [][]ibv.SendRequest{{data}, {probe}, {probe, data}} {
		_, err := send.postSend(batch)
		require.NoError(t, err)
	}
	assert.Equal(t, []abi.SGE{rawPiece(1), {}, {}, rawPiece(1)}, driver.heads)
}

func TestInlineListBecomesOneEntry(t *testing.T) {
	send, _ := fakeQueues(t, 100)
	send.maxInline = maxInline
	var sends []ibv.SendRequest
	var want [][]byte
	for i, size := range slices.Repeat([]int{3, maxInline, 700}, 5) {
		data := slices.Concat([]byte{'<'}, slices.Repeat([]byte{byte(i)}, size-2), []byte{'>'})
		list := []ibv.SGE{{Buf: data[:1]}, {Buf: data[1 : size-1]}, {Buf: data[size-1:]}}
		sends, want = append(sends, ibv.SendRequest{Flags: ibv.SendInline, List: list}), append(want, data)
	}
	posted, err := send.postSend(sends)
	require.NoError(t, err)
	require.Equal(t, len(sends), posted)
	_, err = send.postOneSided([]ibv.OneSidedRequest{{Op: ibv.OpWrite, Flags: ibv.SendInline, List: sends[0].List}})
	require.NoError(t, err)
	assert.Equal(t, append(want, want[0]), driver.inline)
	for _, list := range driver.lists {
		assert.Len(t, list, 1)
	}
}

func TestReadListHasALimitOfItsOwn(t *testing.T) {
	send, _ := fakeQueues(t, 10)
	two := []ibv.SGE{piece(0), piece(8)}
	posted, err := send.postOneSided([]ibv.OneSidedRequest{
		{Op: ibv.OpWrite, List: two}, {Op: ibv.OpRead, List: two[:1]}, {Op: ibv.OpRead, List: two},
	})
	require.ErrorIs(t, err, syscall.EINVAL)
	assert.Equal(t, 2, posted)
}

func TestRefusalByAnEndedQP(t *testing.T) {
	flushed := &ibv.StatusError{Status: ibv.StatusFlushed}
	for _, c := range []struct {
		iWARP, ended bool
		refusal      syscall.Errno
		state        int32
	}{
		{true, true, syscall.EINVAL, abi.IBV_QPS_RTS},
		{true, true, syscall.ENOTCONN, abi.IBV_QPS_RTS},
		{true, false, syscall.ENOMEM, abi.IBV_QPS_RTS},
		{true, true, syscall.EIO, abi.IBV_QPS_ERR},     // erdma
		{false, true, syscall.EINVAL, abi.IBV_QPS_ERR}, // MANA
		{false, false, syscall.EINVAL, abi.IBV_QPS_INIT},
	} {
		send, recv := fakeQueues(t, 0)
		driver.refusal = c.refusal
		driver.qp.State = c.state
		q := &queuePair{object: object{device: &device{iWARP: c.iWARP}, handle: addrOf(&driver.qp)}, send: *send, recv: *recv}
		_, sendErr := q.PostSend([]ibv.SendRequest{{Op: ibv.OpProbe}})
		_, recvErr := q.PostRecv([]ibv.RecvRequest{{SGE: piece(0)}})
		for _, err := range []error{sendErr, recvErr} {
			if c.ended {
				assert.Equal(t, flushed, err)
			} else {
				assert.ErrorIs(t, err, c.refusal)
			}
		}
		_, err := q.PostRecv([]ibv.RecvRequest{{}})
		assert.ErrorIs(t, err, syscall.EINVAL, "the caller's own mistake")
	}
}

func TestOneSidedEncoding(t *testing.T) {
	send, _ := fakeQueues(t, 10)
	remote, list := ibv.RemoteAddr{Addr: 64, Key: 7}, []ibv.SGE{piece(0)}
	_, err := send.postOneSided([]ibv.OneSidedRequest{
		{Op: ibv.OpWriteImmediate, Remote: remote, List: list, Immediate: 0x01020304, Flags: ibv.SendFence | ibv.SendInline},
		{Op: ibv.OpCompareSwap, Remote: remote, List: list, Compare: 1, Operand: 2, Flags: ibv.SendSignaled},
		{Op: ibv.OpFetchAdd, Remote: remote, List: list, Operand: 3},
	})
	require.NoError(t, err)
	for i := range driver.sends {
		wr := &driver.sends[i]
		wr.Next, wr.List, wr.Count = 0, 0, 0
	}
	assert.Equal(t, []abi.SendWR{
		{
			Opcode: abi.IBV_WR_RDMA_WRITE_WITH_IMM, RemoteAddr: 64, KeyOrOperand: 7, Immediate: 0x04030201,
			Flags: abi.IBV_SEND_FENCE | abi.IBV_SEND_INLINE,
		},
		{Opcode: abi.IBV_WR_ATOMIC_CMP_AND_SWP, RemoteAddr: 64, KeyOrOperand: 1, Swap: 2, AtomicKey: 7, Flags: abi.IBV_SEND_SIGNALED},
		{Opcode: abi.IBV_WR_ATOMIC_FETCH_AND_ADD, RemoteAddr: 64, KeyOrOperand: 3, AtomicKey: 7},
	}, driver.sends)
}

func TestDataPathAllocatesNothing(t *testing.T) {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes sync.Pool allocate")
	}
	// Given a handle of zero, abs is a driver that takes all and completes nothing.
	var abs function
	_, err := openLibrary("libc.so.6", map[string]*function{"abs": &abs})
	require.NoError(t, err)
	require.NoError(t, mapScratch())
	idle := ccall.Direct(abs.addr, 0, 0, 0)
	queue := workQueue{post: idle, maxSGE: 1}
	cq := completionQueue{poll: idle, arm: idle}
	sends, recvs := []ibv.SendRequest{{List: []ibv.SGE{piece(0)}}}, []ibv.RecvRequest{{SGE: piece(0)}}
	into := make([]ibv.Completion, 4)
	assert.Zero(t, testing.AllocsPerRun(1000, func() {
		sent, sendErr := queue.postSend(sends)
		offered, recvErr := queue.postRecv(recvs)
		_, pollErr := cq.Poll(into)
		if sent+offered != 2 || sendErr != nil || recvErr != nil || pollErr != nil || cq.Arm() != nil {
			t.Fatal(sendErr, recvErr, pollErr)
		}
	}))
}
