package ibvtest

import (
	"encoding/binary"
	"net/netip"
	"sync/atomic"
	"unsafe"

	"github.com/rsock-go/rnet/ibv"
)

// deliver carries out a request at the peer, or else blocks the QP and
// reports that it is not done.
func (q *qp) deliver(r *request) (status ibv.Status, done bool) {
	if !q.reaches(r) {
		q.blockFor(noAnswer, q.retryTimeout, ibv.StatusRetryExceeded)
		return 0, false
	}
	if r.op == ibv.OpSend || r.op == ibv.OpWriteImmediate {
		rq, retries := q.peer.rq, q.rnrRetry > 0
		if rq.buffers.len == 0 {
			q.dev.host.counters.RNRs++
			if !retries {
				_ = q.f.violation("send from %v to %v without a posted receive, and no RNR retry", q.addr(), q.peer.addr())
				return ibv.StatusRNRRetryExceeded, true
			}
		}
		if rq.buffers.len == 0 || retries && rq.waiters.len > 0 && !q.hasTurn {
			q.awaitReceive()
			return 0, false
		}
	}
	if r.op == ibv.OpSend {
		return q.deliverSend(r), true
	}
	q.tap(r, nil)
	if status = q.peer.respond(r); status != ibv.StatusSuccess {
		r.status = status
		q.peer.fault()
	}
	return status, true
}

func (q *qp) addr() netip.AddrPort {
	if q.endpoint != nil {
		return q.endpoint.local
	}
	return netip.AddrPortFrom(q.port.addr, 0)
}

func (q *qp) tap(r *request, data []byte) {
	if tap := q.f.cfg.Tap; tap != nil {
		tap(Message{From: q.addr(), To: q.peer.addr(), Op: r.op, Inline: r.flags&ibv.SendInline != 0, Data: data})
	}
}

func (q *qp) takeBuffer() buffer {
	b := q.rq.buffers.pop()
	if q.srq != nil {
		q.srq.checkLimit()
	}
	return b
}

func (q *qp) deliverSend(r *request) ibv.Status {
	peer := q.peer
	b := peer.takeBuffer()
	e := cqEntry{Completion: ibv.Completion{ID: b.id, Op: ibv.OpRecv, Len: uint32(r.size)}, qp: peer, region: b.region}
	if r.size > len(b.mem) {
		e.Status = ibv.StatusLocalLength
		peer.cq.add(e)
		peer.enterError()
		return ibv.StatusRemoteInvalidRequest
	}
	if q.f.cfg.SkipPayload {
		r.gather(b.mem[:min(r.size, headSize)])
	} else {
		r.gather(b.mem)
	}
	q.tap(r, b.mem[:r.size])
	peer.cq.add(e)
	return ibv.StatusSuccess
}

// respond carries out a one-sided request on the QP's own memory.
func (q *qp) respond(r *request) ibv.Status {
	need := ibv.AccessRemoteWrite
	if r.op == ibv.OpRead {
		need = ibv.AccessRemoteRead
	} else if r.fetches() {
		need = ibv.AccessRemoteAtomic
	}
	if q.access&need == 0 || r.fetches() && q.responderDepth == 0 ||
		need == ibv.AccessRemoteAtomic && r.remote.Addr%8 != 0 {
		return ibv.StatusRemoteInvalidRequest
	}
	// A request without bytes needs no key.
	var target []byte
	if r.size > 0 {
		if target = q.pd.reach(r.remote, r.size, need); target == nil {
			return ibv.StatusRemoteAccess
		}
	}
	switch need {
	case ibv.AccessRemoteRead:
		r.scatter(target)
	case ibv.AccessRemoteAtomic:
		binary.NativeEndian.PutUint64(r.pieces[0].mem, r.apply((*atomic.Uint64)(unsafe.Pointer(&target[0]))))
	default:
		r.gather(target)
	}
	if r.op == ibv.OpWriteImmediate {
		b := q.takeBuffer()
		done := ibv.Completion{ID: b.id, Op: ibv.OpRecvImmediate, Len: uint32(r.size), Immediate: r.immediate}
		q.cq.add(cqEntry{Completion: done, qp: q, region: b.region})
	}
	return ibv.StatusSuccess
}

// apply carries out an atomic request and returns the old value.
func (r *request) apply(word *atomic.Uint64) uint64 {
	if r.op == ibv.OpFetchAdd {
		return word.Add(r.operand) - r.operand
	}
	for {
		if old := word.Load(); old != r.compare || word.CompareAndSwap(old, r.operand) {
			return old
		}
	}
}
