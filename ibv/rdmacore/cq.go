//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"math/bits"
	"net"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/internal/leaf/census"
	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// ackBatch is how many completion events share one acknowledgement, which
// takes a lock in C.
const ackBatch = 256

type completionQueue struct {
	object
	pollEntry, armEntry uintptr
	home                scratchHome
	onEvent             func(ibv.Event)
	overrun, closed     atomic.Bool
	// lost is set after the device's subscribers have heard of its end, so that
	// they know the cause before Arm fails.
	lost atomic.Bool

	channel *abi.CompChannel
	file    pollfile.File
	// fetch is fetchEvent, bound once so that Wait allocates nothing.
	fetch   func(uintptr) bool
	unacked atomic.Uint32
}

var _ ibv.ResizableCQ = (*completionQueue)(nil)

func (d *device) CreateCQ(cfg ibv.CQConfig) (ibv.CQ, error) {
	if err := errors.Join(d.err(), check.CQ(cfg, d.attr)); err != nil {
		return nil, err
	}
	channel, err := lib.createCompChannel.create(addrOf(d.context))
	if err != nil {
		return nil, err
	}
	q := &completionQueue{
		pollEntry: d.context.PollCQ, armEntry: d.context.ReqNotifyCQ,
		home: newScratchHome(), onEvent: cfg.OnEvent, channel: at[abi.CompChannel](channel),
	}
	q.fetch = q.fetchEvent
	if q.file, err = newPollFile(q.channel.FD, "RDMA completion channel"); err != nil {
		q.destroyChannel()
		return nil, err
	}
	handle, err := lib.createCQ.create(addrOf(d.context), uintptr(cfg.Entries), 0, channel, uintptr(cfg.Vector))
	if err != nil {
		_ = q.file.Close()
		q.destroyChannel()
		return nil, explainPinning(err)
	}
	q.adopt(d, handle, census.CQ, q.onAsync)
	if d.err() != nil {
		q.lost.Store(true) // The end came too early for onAsync.
	}
	return q, nil
}

func (q *completionQueue) onAsync(event int32) {
	switch event {
	case abi.IBV_EVENT_CQ_ERR:
		q.overrun.Store(true)
		q.Wake()
		emit(q.onEvent, ibv.Event{Type: ibv.EventCQError})
	case abi.IBV_EVENT_DEVICE_FATAL:
		q.lost.Store(true)
		q.Wake()
	}
}

func (q *completionQueue) Poll(into []ibv.Completion) (int, error) {
	s := q.home.borrow()
	defer s.release()
	total := 0
	for total < len(into) {
		want := min(len(into)-total, scratchRequests)
		got := int(s.call(q.pollEntry, q.handle, uintptr(want), addrOf(&s.completions[0])))
		if got < 0 {
			return total, &ibv.EventError{Event: ibv.Event{Type: ibv.EventCQError, Status: got}}
		}
		for i := range got {
			into[total+i] = completionOf(&s.completions[i])
		}
		if total += got; got < want {
			break
		}
	}
	if total == 0 && q.overrun.Load() {
		return 0, &ibv.EventError{Event: ibv.Event{Type: ibv.EventCQError}}
	}
	return total, nil
}

func completionOf(wc *abi.WC) ibv.Completion {
	c := ibv.Completion{ID: wc.ID, QP: wc.QP, Status: ibv.Status(wc.Status)}
	if c.Status != ibv.StatusSuccess {
		c.VendorErr = wc.VendorErr
		return c
	}
	switch wc.Opcode {
	case abi.IBV_WC_RECV:
		c.Op, c.Len = ibv.OpRecv, wc.Len
	case abi.IBV_WC_SEND:
		c.Op = ibv.OpSend
	case abi.IBV_WC_RECV_RDMA_WITH_IMM:
		c.Op, c.Len, c.Immediate = ibv.OpRecvImmediate, wc.Len, bits.ReverseBytes32(wc.Immediate)
	case abi.IBV_WC_RDMA_WRITE:
		c.Op = ibv.OpWrite
	case abi.IBV_WC_RDMA_READ:
		c.Op = ibv.OpRead
	case abi.IBV_WC_COMP_SWAP:
		c.Op = ibv.OpCompareSwap
	case abi.IBV_WC_FETCH_ADD:
		c.Op = ibv.OpFetchAdd
	}
	return c
}

func (q *completionQueue) Arm() error {
	if q.lost.Load() {
		return q.device.err()
	}
	s := q.home.borrow()
	defer s.release()
	if result := s.call(q.armEntry, q.handle, 0, 0); result != 0 {
		return commandError("ibv_req_notify_cq", errnoOf(result))
	}
	return nil
}

// fetchEvent goes through the library, where mlx5 counts events for its next
// arming. It fails only on an empty channel or a hang-up, which the poller sees.
func (q *completionQueue) fetchEvent(uintptr) bool {
	s := q.home.borrow()
	defer s.release()
	// Both results are known, and land where they do no harm.
	if s.call(lib.getCQEvent.addr, addrOf(q.channel), addrOf(&s.sges[0].Addr), addrOf(&s.refused)) != 0 {
		return false
	}
	if q.unacked.Add(1) == ackBatch {
		s.call(lib.ackCQEvents.addr, q.handle, uintptr(q.unacked.Swap(0)), 0)
	}
	return true
}

func (q *completionQueue) Wait() error {
	switch err := q.file.Wait(q.fetch); {
	case q.closed.Load():
		return net.ErrClosed
	case err != nil:
		return &ibv.EventError{Event: ibv.Event{Type: ibv.EventDeviceRemoved}}
	}
	return nil
}

func (q *completionQueue) Wake() { q.file.Wake() }

func (q *completionQueue) Resize(entries int) error {
	if err := check.Range("CQ size", entries, 1, q.device.attr.MaxCQEntries); err != nil {
		return err
	}
	return explainPinning(lib.resizeCQ.run(q.handle, uintptr(entries)))
}

func (q *completionQueue) Close() error {
	q.mu.Lock()
	if !q.closed.Swap(true) {
		_ = q.file.Close()
		lib.ackCQEvents.call(q.handle, uintptr(q.unacked.Swap(0)))
	}
	q.mu.Unlock()
	return q.destroy(&lib.destroyCQ, q.destroyChannel)
}

func (q *completionQueue) destroyChannel() {
	// After a removal the library may have kept the CQ, and so keeps the channel.
	if fd := q.channel.FD; lib.destroyCompChannel.run(addrOf(q.channel)) != nil {
		_ = unix.Close(int(fd))
	}
}
