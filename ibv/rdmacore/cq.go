//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"errors"
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/check"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/ccall"
	"github.com/rsock-go/rnet/internal/leaf/census"
)

// ackBatch is how many completion events share one acknowledgement, which
// takes a lock in C.
const ackBatch = 256

// pollBatch is how many completions one call into C can bring.
const pollBatch = 64

type completionQueue struct {
	object
	poll, arm ccall.Site
	onEvent   func(ibv.Event)
	overrun   atomic.Bool
	// lost is set after the device's subscribers have heard of its end, so that
	// they know the cause before Arm fails.
	lost atomic.Bool

	channel  *abi.CompChannel
	events   completionChannel
	getEvent ccall.Site
	// eventOf takes the results of getEvent, which are known.
	eventOf [2]uintptr
	// unacked is the waiter's, and Close's once no Wait is left.
	unacked uintptr
	ack     ccall.Site

	// polled needs no lock, since a CQ has one poller at a time.
	polled [pollBatch]abi.WC
}

var (
	_ ibv.ResizableCQ = (*completionQueue)(nil)
	_ ibv.BlockingCQ  = (*completionQueue)(nil)
)

func (d *device) CreateCQ(cfg ibv.CQConfig) (ibv.CQ, error) {
	if err := errors.Join(d.err(), check.CQ(cfg, d.attr)); err != nil {
		return nil, err
	}
	channel, err := lib.createCompChannel.create(addrOf(d.context))
	if err != nil {
		return nil, err
	}
	q := &completionQueue{
		onEvent: cfg.OnEvent, channel: at[abi.CompChannel](channel),
	}
	if err = q.events.open(q.channel.FD, q.fetchEvent); err != nil {
		q.destroyChannel()
		return nil, err
	}
	handle, err := lib.createCQ.create(addrOf(d.context), uintptr(cfg.Entries), 0, channel, uintptr(cfg.Vector))
	if err != nil {
		q.events.close()
		q.destroyChannel()
		return nil, explainPinning(err)
	}
	q.poll, q.arm = ccall.Direct(d.context.PollCQ, handle, 0, 0), ccall.Direct(d.context.ReqNotifyCQ, handle, 0, 0)
	q.getEvent = ccall.Direct(lib.getCQEvent.addr, channel, addrOf(&q.eventOf[0]), addrOf(&q.eventOf[1]))
	q.ack = ccall.Plain(lib.ackCQEvents.addr, handle, ackBatch, 0)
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
	total := 0
	for total < len(into) {
		want := min(len(into)-total, pollBatch)
		q.poll.Args[1], q.poll.Args[2] = uintptr(want), addrOf(&q.polled[0])
		got := int(q.poll.Call())
		if got < 0 {
			return total, &ibv.EventError{Event: ibv.Event{Type: ibv.EventCQError, Status: got}}
		}
		for i := range got {
			setCompletion(&into[total+i], &q.polled[i])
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

var completedOps = [256]ibv.Op{
	abi.IBV_WC_SEND:               ibv.OpSend,
	abi.IBV_WC_RDMA_WRITE:         ibv.OpWrite,
	abi.IBV_WC_RDMA_READ:          ibv.OpRead,
	abi.IBV_WC_COMP_SWAP:          ibv.OpCompareSwap,
	abi.IBV_WC_FETCH_ADD:          ibv.OpFetchAdd,
	abi.IBV_WC_RECV:               ibv.OpRecv,
	abi.IBV_WC_RECV_RDMA_WITH_IMM: ibv.OpRecvImmediate,
}

// setCompletion takes only the fields that the status and the operation define.
func setCompletion(c *ibv.Completion, wc *abi.WC) {
	*c = ibv.Completion{ID: wc.ID, QP: wc.QP, Status: ibv.Status(wc.Status)}
	if wc.Status != uint32(ibv.StatusSuccess) {
		c.VendorErr = wc.VendorErr
	} else if c.Op = completedOps[uint8(wc.Opcode)]; c.Op >= ibv.OpRecv {
		c.Len = wc.Len
		if c.Op == ibv.OpRecvImmediate {
			c.Immediate = bits.ReverseBytes32(wc.Immediate)
		}
	}
}

func (q *completionQueue) Arm() error {
	if q.lost.Load() {
		return q.device.err()
	}
	if result := q.arm.Call(); result != 0 {
		return commandError("ibv_req_notify_cq", errnoOf(result))
	}
	return nil
}

// fetchEvent goes through the library, where mlx5 counts events for its next
// arming. It fails only on an empty channel or a hang-up, which the poller sees.
func (q *completionQueue) fetchEvent(uintptr) bool {
	if q.getEvent.Call() != 0 {
		return false
	}
	if q.unacked++; q.unacked == ackBatch {
		q.ack.Call()
		q.unacked = 0
	}
	return true
}

func (q *completionQueue) Wait() error { return q.events.park() }

func (q *completionQueue) Block() error { return q.events.block() }

func (q *completionQueue) Wake() { q.events.wake() }

func (q *completionQueue) Resize(entries int) error {
	if err := check.Range("CQ size", entries, 1, q.device.attr.MaxCQEntries); err != nil {
		return err
	}
	return explainPinning(lib.resizeCQ.run(q.handle, uintptr(entries)))
}

func (q *completionQueue) Close() error {
	q.mu.Lock()
	if q.events.close() {
		lib.ackCQEvents.call(q.handle, q.unacked)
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
