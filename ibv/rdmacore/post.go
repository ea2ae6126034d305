//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"math"
	"math/bits"
	"runtime"
	"unsafe"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/ccall"
)

// A workQueue is a send or receive queue as the data path sees it.
type workQueue struct {
	name string
	// post takes the queue's handle, the first request and where to name a refused one.
	post    ccall.Site
	refused uintptr
	home    scratchHome
	// Not every driver checks these limits, which only sends have.
	maxSGE, maxReadSGE, maxInline int

	// A lone request is built here. A queue has one poster at a time, so that
	// takes no lock.
	sges [2]abi.SGE
	recv abi.RecvWR
	send abi.SendWR
}

// aim prepares a post of the requests that are chained from first.
func (w *workQueue) aim(first uintptr) {
	w.refused, w.post.Args[1], w.post.Args[2] = 0, first, addrOf(&w.refused)
}

// refusal says how many of count requests the driver took before it failed. If
// it names none as refused, they are all queued and only the doorbell failed.
func (w *workQueue) refusal(result int32, size uintptr, count int) (int, error) {
	if w.refused != 0 {
		count = min(count, int((w.refused-w.post.Args[1])/size))
	}
	return count, commandError(w.name, errnoOf(result))
}

// submit posts count requests of the given size, and returns how many the driver took.
func (w *workQueue) submit(first, size uintptr, count int) (int, error) {
	w.aim(first)
	if result := w.post.Call(); result != 0 {
		return w.refusal(result, size, count)
	}
	return count, nil
}

// setSGE refuses an empty buffer, which some adapters read as one of 2 GiB.
func setSGE(to *abi.SGE, from *ibv.SGE) bool {
	to.Addr, to.Len, to.Key = uintptr(unsafe.Pointer(unsafe.SliceData(from.Buf))), uint32(len(from.Buf)), from.Key
	return uint(len(from.Buf)-1) < math.MaxInt32
}

func badBuffer(sge *ibv.SGE) error { return invalid("buffer of %d bytes", len(sge.Buf)) }

func (w *workQueue) postRecv(requests []ibv.RecvRequest) (int, error) {
	if len(requests) != 1 || !setSGE(&w.sges[0], &requests[0].SGE) {
		return w.postRecvBatch(requests)
	}
	w.recv.ID, w.recv.List, w.recv.Count = requests[0].ID, addrOf(&w.sges[0]), 1
	w.aim(addrOf(&w.recv))
	if result := w.post.Call(); result != 0 {
		return w.refusal(result, unsafe.Sizeof(w.recv), 1)
	}
	return 1, nil
}

func (w *workQueue) postRecvBatch(requests []ibv.RecvRequest) (posted int, err error) {
	s := w.home.borrow()
	for posted < len(requests) && err == nil {
		count := 0
		for ; count < min(len(requests)-posted, scratchRequests); count++ {
			request, wr := &requests[posted+count], &s.recvs[count]
			if !setSGE(&s.sges[count], &request.SGE) {
				err = badBuffer(&request.SGE)
				break
			}
			*wr = abi.RecvWR{ID: request.ID, Next: addrOf(wr) + unsafe.Sizeof(*wr), List: addrOf(&s.sges[count]), Count: 1}
		}
		if count == 0 {
			break
		}
		s.recvs[count-1].Next = 0
		taken, refusal := w.submit(addrOf(&s.recvs[0]), unsafe.Sizeof(s.recvs[0]), count)
		if posted += taken; refusal != nil {
			err = refusal
		}
	}
	s.release()
	return posted, err
}

// A sendChain gathers requests in a scratch, and posts them when that is full.
type sendChain struct {
	queue                       *workQueue
	scratch                     *scratch
	count, sges, joined, posted int
}

// add appends a request and returns it for its remote fields to be set.
func (c *sendChain) add(id uint64, opcode uint32, flags ibv.SendFlags, list []ibv.SGE) (*abi.SendWR, error) {
	if len(list) > c.queue.maxSGE {
		return nil, invalid("list of %d entries on a QP that takes %d", len(list), c.queue.maxSGE)
	}
	join := flags&ibv.SendInline != 0 && len(list) > 1
	if c.count == scratchRequests || c.sges+max(1, len(list)) > scratchSGEs || join && c.joined+c.queue.maxInline > scratchJoined {
		if err := c.submit(); err != nil {
			return nil, err
		}
	}
	// irdma sends a WRITE's first entry even if the list is empty, and cxgb4 and
	// erdma look at it, so an empty list gets a blank one of its own.
	c.scratch.sges[c.sges] = abi.SGE{}
	size := 0
	for i := range list {
		if !setSGE(&c.scratch.sges[c.sges+i], &list[i]) {
			return nil, badBuffer(&list[i])
		}
		size += len(list[i].Buf)
	}
	if flags&ibv.SendInline != 0 && size > c.queue.maxInline {
		return nil, invalid("%d bytes inline on a QP that takes %d", size, c.queue.maxInline)
	}
	entries := len(list)
	if join {
		c.scratch.sges[c.sges], entries = c.join(list), 1
	}
	wr := &c.scratch.sends[c.count]
	*wr = abi.SendWR{
		ID: id, Next: addrOf(wr) + unsafe.Sizeof(*wr), Opcode: opcode, Flags: sendFlags(flags),
		List: addrOf(&c.scratch.sges[c.sges]), Count: int32(entries),
	}
	c.count++
	c.sges += max(1, entries)
	return wr, nil
}

// join makes one entry of an inline list. Before rdma-core 44, irdma sends only
// the first and reports success.
func (c *sendChain) join(list []ibv.SGE) abi.SGE {
	start := c.joined
	for i := range list {
		c.joined += copy(c.scratch.joined[c.joined:], list[i].Buf)
	}
	return abi.SGE{Addr: addrOf(&c.scratch.joined[start]), Len: uint32(c.joined - start)}
}

func (c *sendChain) submit() error {
	if c.count == 0 {
		return nil
	}
	sends := &c.scratch.sends
	sends[c.count-1].Next = 0
	taken, err := c.queue.submit(addrOf(&sends[0]), unsafe.Sizeof(sends[0]), c.count)
	c.count, c.sges, c.joined, c.posted = 0, 0, 0, c.posted+taken
	return err
}

// finish posts the requests that came before err, and reports the first failure.
func (c *sendChain) finish(err error) (int, error) {
	if refusal := c.submit(); refusal != nil {
		err = refusal
	}
	c.scratch.release()
	return c.posted, err
}

func sendFlags(flags ibv.SendFlags) (raw uint32) {
	if flags&ibv.SendSignaled != 0 {
		raw |= abi.IBV_SEND_SIGNALED
	}
	if flags&ibv.SendInline != 0 {
		raw |= abi.IBV_SEND_INLINE
	}
	if flags&ibv.SendFence != 0 {
		raw |= abi.IBV_SEND_FENCE
	}
	return raw
}

// postSend leaves all but a lone, valid send of one or two pieces to postSendBatch.
func (w *workQueue) postSend(requests []ibv.SendRequest) (int, error) {
	if len(requests) != 1 || requests[0].Op != ibv.OpSend {
		return w.postSendBatch(requests)
	}
	r, simple := &requests[0], false
	switch inline := r.Flags&ibv.SendInline != 0; len(r.List) {
	case 1:
		simple = setSGE(&w.sges[0], &r.List[0]) && (!inline || len(r.List[0].Buf) <= w.maxInline)
	case 2:
		simple = !inline && w.maxSGE >= 2 && setSGE(&w.sges[0], &r.List[0]) && setSGE(&w.sges[1], &r.List[1])
	}
	if !simple {
		return w.postSendBatch(requests)
	}
	wr := &w.send
	wr.ID, wr.Opcode, wr.Flags = r.ID, abi.IBV_WR_SEND, sendFlags(r.Flags)
	wr.List, wr.Count = addrOf(&w.sges[0]), int32(len(r.List))
	w.aim(addrOf(wr))
	result := w.post.Call()
	runtime.KeepAlive(r) // Inline bytes may be Go's, and C has only their addresses.
	if result != 0 {
		return w.refusal(result, unsafe.Sizeof(*wr), 1)
	}
	return 1, nil
}

func (w *workQueue) postSendBatch(requests []ibv.SendRequest) (int, error) {
	defer runtime.KeepAlive(unsafe.SliceData(requests))
	chain := sendChain{queue: w, scratch: w.home.borrow()}
	var err error
	for i := 0; i < len(requests) && err == nil; i++ {
		switch r := &requests[i]; {
		case r.Op == ibv.OpSend:
			_, err = chain.add(r.ID, abi.IBV_WR_SEND, r.Flags, r.List)
		case r.Op == ibv.OpProbe && len(r.List) == 0:
			_, err = chain.add(r.ID, abi.IBV_WR_RDMA_WRITE, r.Flags, nil)
		default:
			err = invalid("operation %d is not a send or an empty probe", r.Op)
		}
	}
	return chain.finish(err)
}

func (w *workQueue) postOneSided(requests []ibv.OneSidedRequest) (int, error) {
	defer runtime.KeepAlive(unsafe.SliceData(requests))
	chain := sendChain{queue: w, scratch: w.home.borrow()}
	var err error
	for i := 0; i < len(requests) && err == nil; i++ {
		err = chain.addOneSided(&requests[i])
	}
	return chain.finish(err)
}

var oneSidedOpcodes = [...]uint32{
	ibv.OpWrite:          abi.IBV_WR_RDMA_WRITE,
	ibv.OpWriteImmediate: abi.IBV_WR_RDMA_WRITE_WITH_IMM,
	ibv.OpRead:           abi.IBV_WR_RDMA_READ,
	ibv.OpCompareSwap:    abi.IBV_WR_ATOMIC_CMP_AND_SWP,
	ibv.OpFetchAdd:       abi.IBV_WR_ATOMIC_FETCH_AND_ADD,
}

func (c *sendChain) addOneSided(r *ibv.OneSidedRequest) error {
	if r.Op < ibv.OpWrite || r.Op > ibv.OpFetchAdd {
		return invalid("operation %d is not one-sided", r.Op)
	}
	atomic := r.Op == ibv.OpCompareSwap || r.Op == ibv.OpFetchAdd
	if atomic && (len(r.List) != 1 || len(r.List[0].Buf) != 8) {
		return invalid("an atomic takes one buffer of 8 bytes")
	}
	if r.Op == ibv.OpRead && len(r.List) > c.queue.maxReadSGE {
		return invalid("READ into %d buffers on a device that takes %d", len(r.List), c.queue.maxReadSGE)
	}
	if r.Flags&ibv.SendInline != 0 && (atomic || r.Op == ibv.OpRead) {
		return invalid("a READ or an atomic cannot be inline")
	}
	wr, err := c.add(r.ID, oneSidedOpcodes[r.Op], r.Flags, r.List)
	if err != nil {
		return err
	}
	wr.RemoteAddr = r.Remote.Addr
	switch r.Op {
	case ibv.OpCompareSwap:
		wr.KeyOrOperand, wr.Swap, wr.AtomicKey = r.Compare, r.Operand, r.Remote.Key
	case ibv.OpFetchAdd:
		wr.KeyOrOperand, wr.AtomicKey = r.Operand, r.Remote.Key
	default:
		wr.KeyOrOperand, wr.Immediate = uint64(r.Remote.Key), bits.ReverseBytes32(r.Immediate)
	}
	return nil
}
