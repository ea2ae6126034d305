package ibvtest

import (
	"hash/maphash"

	"github.com/rsock-go/rnet/ibv"
)

// A request is an entry of a send queue.
type request struct {
	id               uint64
	op               ibv.Op
	flags            ibv.SendFlags
	status           ibv.Status
	immediate        uint32
	remote           ibv.RemoteAddr
	operand, compare uint64

	size   int
	pieces []piece
	copied []byte // inline or buffered data, as the only piece
	// sum is the checksum of the pieces, if they are watched for changes.
	sum     uint64
	watched bool
}

type piece struct {
	mem    []byte
	region *mr // nil for copied data
}

func (f *Fabric) newRequest(id uint64, op ibv.Op, flags ibv.SendFlags) *request {
	var r *request
	if last := len(f.spare) - 1; last >= 0 {
		r, f.spare = f.spare[last], f.spare[:last]
	} else {
		r = new(request)
	}
	r.id, r.op, r.flags, r.status = id, op, flags, ibv.StatusSuccess
	r.size, r.pieces, r.copied, r.watched = 0, r.pieces[:0], r.copied[:0], false
	return r
}

func (f *Fabric) freeRequest(r *request) {
	for _, p := range r.pieces {
		if p.region != nil {
			p.region.posted--
		}
	}
	f.spare = append(f.spare, r)
}

// fetches reports whether the request brings data back from the peer.
func (r *request) fetches() bool { return r.op >= ibv.OpRead }

// gather copies the request's bytes, as far as into has room.
func (r *request) gather(into []byte) {
	for _, p := range r.pieces {
		into = into[copy(into, p.mem):]
	}
}

func (r *request) scatter(from []byte) {
	for _, p := range r.pieces {
		from = from[copy(p.mem, from):]
	}
}

func (f *Fabric) checksum(r *request) uint64 {
	var sum uint64
	for _, p := range r.pieces {
		mem := p.mem
		if !f.delayed && len(mem) > 2*headSize {
			sum = 31*sum + maphash.Bytes(f.hashSeed, mem[:headSize])
			mem = mem[len(mem)-headSize:]
		}
		sum = 31*sum + maphash.Bytes(f.hashSeed, mem)
	}
	return sum
}

// watch starts to guard the buffers that the device will read.
func (f *Fabric) watch(r *request) {
	if r.flags&ibv.SendInline == 0 && !r.fetches() && !f.cfg.SkipPayload {
		r.sum, r.watched = f.checksum(r), true
	}
}

func (q *qp) PostSend(requests []ibv.SendRequest) (int, error) {
	return q.postEach("PostSend", len(requests), func(i int) error {
		req := &requests[i]
		if req.Op != ibv.OpSend && (req.Op != ibv.OpProbe || len(req.List) > 0) {
			return q.f.violation("PostSend takes OpSend, or OpProbe with no list, not operation %d", req.Op)
		}
		return q.post(q.f.newRequest(req.ID, req.Op, req.Flags), req.List)
	})
}

func (q *qp) PostOneSided(requests []ibv.OneSidedRequest) (int, error) {
	return q.postEach("PostOneSided", len(requests), func(i int) error {
		req := &requests[i]
		if err := q.checkOneSided(req); err != nil {
			return err
		}
		r := q.f.newRequest(req.ID, req.Op, req.Flags)
		r.remote, r.immediate, r.operand, r.compare = req.Remote, req.Immediate, req.Operand, req.Compare
		return q.post(r, req.List)
	})
}

func (q *qp) checkOneSided(req *ibv.OneSidedRequest) error {
	atomic := req.Op == ibv.OpCompareSwap || req.Op == ibv.OpFetchAdd
	fetches := atomic || req.Op == ibv.OpRead
	switch {
	case req.Op < ibv.OpWrite || req.Op > ibv.OpFetchAdd:
		return q.f.violation("operation %d is not one-sided", req.Op)
	case q.dev.adapter.iWARP && (atomic || req.Op == ibv.OpWriteImmediate):
		return q.f.violation("iWARP has no atomics and no immediate data")
	case atomic && q.f.cfg.NoAtomics:
		return q.f.violation("the device has no atomics")
	case atomic && (len(req.List) != 1 || len(req.List[0].Buf) != 8):
		return q.f.violation("an atomic needs one SGE of 8 bytes")
	case req.Op == ibv.OpRead && len(req.List) > q.dev.maxReadSGE():
		return q.f.violation("a READ into %d buffers, over MaxReadSGE", len(req.List))
	case fetches && req.Flags&ibv.SendInline != 0:
		return q.f.violation("a READ or an atomic cannot be inline")
	case fetches && q.initiatorDepth == 0 && !q.failed():
		return q.f.violation("a READ or an atomic with an InitiatorDepth of 0 never starts")
	}
	return nil
}

// postEach calls post for each of count requests, up to the first that it refuses.
func (q *qp) postEach(name string, count int, post func(i int) error) (int, error) {
	activeCalls := q.activeCalls.Add(1)
	defer q.activeCalls.Add(-1)
	q.f.mu.Lock()
	defer q.f.mu.Unlock()
	q.dev.host.counters.Doorbells++
	if activeCalls > 1 {
		return 0, q.f.violation("concurrent posts to one send queue")
	}
	if err := q.dev.enter(name, q.closed); err != nil {
		return 0, err
	}
	if err := q.refusesPosts(); err != nil {
		return 0, err
	}
	if !q.maySend && !q.failed() {
		return 0, q.f.violation("%s too early: it must follow Connect, ReadyToSend or, on the accepting end, a polled receive", name)
	}
	defer q.ringDoorbell()
	for i := range count {
		if err := post(i); err != nil {
			return i, err
		}
	}
	return count, nil
}

// post queues r, or frees it and says why not.
func (q *qp) post(r *request, list []ibv.SGE) error {
	if err := q.fill(r, list); err != nil {
		q.f.freeRequest(r)
		return err
	}
	// A fenced request may send what an earlier READ has yet to bring.
	if r.flags&ibv.SendFence == 0 {
		q.f.watch(r)
	}
	q.sq.push(r)
	counters := &q.dev.host.counters
	counters.Sends++
	counters.Bytes += int64(r.size)
	if r.flags&ibv.SendInline != 0 {
		counters.InlineSends++
	}
	if r.flags&ibv.SendSignaled != 0 {
		counters.SignaledSends++
	}
	return nil
}

func (q *qp) fill(r *request, list []ibv.SGE) error {
	if q.sq.len == q.sendDepth {
		return q.f.violation("send queue full: %d posted, and no completion at or after the oldest has been polled", q.sendDepth)
	}
	if len(list) > q.maxSGE {
		return q.f.violation("too many SGEs: %d on a QP made for %d", len(list), q.maxSGE)
	}
	if r.flags&ibv.SendInline != 0 {
		return q.fillInline(r, list)
	}
	var need ibv.Access
	if r.fetches() {
		need = ibv.AccessLocalWrite
	}
	for i := range list {
		region, err := q.pd.checkLocal(&list[i], need)
		if err != nil {
			return err
		}
		region.posted++
		r.pieces = append(r.pieces, piece{list[i].Buf, region})
		r.size += len(list[i].Buf)
	}
	return nil
}

func (q *qp) fillInline(r *request, list []ibv.SGE) error {
	if q.f.cfg.InlineFirstEntryOnly && len(list) > 1 {
		list = list[:1]
	}
	for i := range list {
		buf := list[i].Buf
		if len(buf) == 0 {
			return q.f.violation("empty SGE")
		}
		if r.size += len(buf); r.size > q.maxInline {
			return q.f.violation("inline message too large: over the QP's %d bytes", q.maxInline)
		}
		r.copied = append(r.copied, buf...)
	}
	r.pieces = append(r.pieces, piece{mem: r.copied})
	return nil
}

func (q *qp) ringDoorbell() {
	if q.failed() {
		q.flush()
	} else {
		q.startSending()
	}
}

// complete ends the oldest request that is not over yet.
func (q *qp) complete(status ibv.Status) {
	r := *q.sq.at(int(q.completed - q.retired))
	q.completed++
	if status == ibv.StatusSuccess && r.flags&ibv.SendSignaled == 0 {
		return
	}
	op := r.op
	if op == ibv.OpProbe || op == ibv.OpWriteImmediate {
		op = ibv.OpWrite
	}
	q.cq.add(cqEntry{Completion: ibv.Completion{ID: r.id, Status: status, Op: op}, qp: q, through: q.completed})
}

// retire gives the program back the slots and buffers before request number end.
func (q *qp) retire(end uint64, verify bool) {
	for ; q.retired < end; q.retired++ {
		r := q.sq.pop()
		if verify && r.watched && r.sum != q.f.checksum(r) {
			_ = q.f.violation("send buffer of request %#x changed while the device owned it", r.id)
		}
		q.f.freeRequest(r)
	}
}
