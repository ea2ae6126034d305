package queuepair

import (
	"syscall"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/sizing"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/ring"
)

const (
	// ChainLength is how many requests can share a doorbell. The device starts on
	// one chain while the next is being filled.
	ChainLength = 4
	// ProbeReserve is the slots of the send queue that Probe leaves free.
	ProbeReserve = 1

	// sendBit marks the id of a send, since a failed completion has no opcode. The
	// rest of it is the queue pair's serial over the request's ring.ID.
	sendBit = 1 << 63
)

// A Send says how a message is posted.
type Send struct {
	// Signaled asks for a completion. Data has it counted in InFlight.Data.
	Signaled, Data bool
}

// InFlight counts the requests on the send queue.
type InFlight struct {
	Signaled, Data, Buffers int
	// Unsignaled counts those posted since the last signaled one.
	Unsignaled int
}

// A slot is a request on the send queue.
type slot struct {
	buffer *buffers.Buffer // nil for a short message or a probe
	Send
}

type sendQueue struct {
	slots    ring.Ring[slot]
	inFlight InFlight

	// Short messages never wait for the pool, so control messages can always go.
	// They are built in inline, and go as one gather entry since some adapters
	// drop the others.
	maxShort int
	inline   [sizing.MaxInline]byte
	// failed says that a request has completed with an error.
	failed bool
	// slab takes the place of inline where the device has no inline room. It is cut into one
	// more place than there are slots, and the next starts at slabNext.
	slab     *buffers.Buffer
	slabNext int

	// chain[:chained] are built and not yet posted. It is empty outside the lock.
	chain   [ChainLength]ibv.SendRequest
	chained int
	lists   [ChainLength]ibv.SGE
}

func (s *sendQueue) open(qp ibv.QP, shape sizing.SendQueue, slabs *buffers.Pool) (err error) {
	s.slots.Resize(shape.Depth)
	if s.maxShort = min(qp.MaxInline(), shape.Inline); s.maxShort < wire.MaxControl {
		s.maxShort = sizing.Slab / (shape.Depth + 1)
		s.slab, err = slabs.Get()
	}
	return err
}

// close returns the buffers of a QP that is closed.
func (s *sendQueue) close(pools *buffers.Pools) {
	for slot, ok := s.slots.Free(); ok; slot, ok = s.slots.Free() {
		if slot.buffer != nil {
			pools.Send.Put(slot.buffer)
		}
	}
	if s.slab != nil {
		pools.Slabs.Put(s.slab)
		s.slab = nil
	}
}

func (f *InFlight) add(s slot, n int) {
	if s.Signaled {
		f.Signaled += n
	}
	if s.Data {
		f.Data += n
	}
	if s.buffer != nil {
		f.Buffers += n
	}
}

// FreeSlots is how many more requests the send queue takes. Each call that
// posts needs one, and the state Open.
func (q *QueuePair) FreeSlots() int { return q.sends.slots.Cap() - q.sends.slots.Len() }

// InFlight counts the requests that have not been seen to succeed.
func (q *QueuePair) InFlight() InFlight { return q.sends.inFlight }

// SendsMayWait reports whether a message can find no receive, and then holds up
// the completion of those before it that were not signaled.
func (q *QueuePair) SendsMayWait() bool { return q.reserved.receives.RNRRetry > 0 }

// Publisher returns the QP if its device publishes sends, or else nil. It may be
// asked until the state is Ended.
func (q *QueuePair) Publisher() ibv.PublishingQP {
	publisher, _ := q.qp.(ibv.PublishingQP)
	return publisher
}

// MaxShort is the longest short message, which needs no buffer from the pool.
func (q *QueuePair) MaxShort() int { return q.sends.maxShort }

// CanPostInPlace reports whether short messages may use PostInPlace.
func (q *QueuePair) CanPostInPlace() bool { return q.device.attr.CopiesOnPost && q.sends.slab == nil }

// NextShort returns the memory in which to build the next short message.
func (q *QueuePair) NextShort(length int) []byte {
	s := &q.sends
	if s.slab == nil {
		return s.inline[:length]
	}
	return s.slab.Buf[s.slabNext:][:length]
}

// PostShort posts the message from NextShort.
func (q *QueuePair) PostShort(message []byte, send Send) {
	s, flags := &q.sends, ibv.SendInline
	s.lists[0] = ibv.SGE{Buf: message}
	if s.slab != nil {
		s.lists[0].Key, flags = s.slab.Key, 0
		if s.slabNext += s.maxShort; s.slabNext+s.maxShort > sizing.Slab {
			s.slabNext = 0
		}
	}
	q.enqueue(ibv.OpSend, flags, s.lists[:1], slot{Send: send})
	q.post()
}

// PostInPlace posts a header from NextShort, and data straight from the caller's
// memory. If that memory faults it reports false, and nothing has changed.
func (q *QueuePair) PostInPlace(header, data []byte) (ok bool) {
	s := &q.sends
	unsignaled := s.inFlight.Unsignaled
	s.lists[0].Buf, s.lists[1].Buf = header, data
	q.enqueue(ibv.OpSend, ibv.SendInline, s.lists[:2], slot{Send: Send{Data: true}})
	posted, err := q.qp.PostSend(s.chain[:1])
	s.lists[1].Buf = nil
	if err == syscall.EFAULT { //nolint:errorlint // the contract has it bare
		undone, _ := s.slots.Undo()
		q.retire(undone)
		s.inFlight.Unsignaled, s.chained = unsignaled, 0
		return false
	}
	q.endPost(posted, err)
	return true
}

// Direct returns the QP if it can send past the send queue, or else nil. What
// goes that way counts as delivered. It may be used while the state is Open.
func (q *QueuePair) Direct() ibv.DirectQP {
	direct, _ := q.qp.(ibv.DirectQP)
	return direct
}

// ChainBuffer adds a message of data to a chain, and takes over its buffer from
// the send pool. The last posts the chain. It is signaled, or the buffers would
// never come back.
func (q *QueuePair) ChainBuffer(b *buffers.Buffer, length int, last bool) {
	list := q.sends.lists[q.sends.chained:][:1]
	list[0] = ibv.SGE{Buf: b.Buf[:length], Key: b.Key}
	q.enqueue(ibv.OpSend, 0, list, slot{b, Send{Signaled: last, Data: true}})
	if last {
		q.post()
	}
}

// ChainProbe starts a chain with a probe, which asks the peer's device for an
// acknowledgement and needs no credit. PostShort posts the chain.
func (q *QueuePair) ChainProbe() { q.enqueue(ibv.OpProbe, 0, nil, slot{Send: Send{Signaled: true}}) }

// PostProbe posts a probe alone.
func (q *QueuePair) PostProbe() {
	q.ChainProbe()
	q.post()
}

// Probe finds out whether the peer is still there, unless a completion that would
// tell as much is awaited. The device repeats a probe until its retries run out.
func (q *QueuePair) Probe() {
	if q.state == Open && q.sends.inFlight.Signaled == 0 && q.FreeSlots() > ProbeReserve {
		q.Counts.Probes++
		q.PostProbe()
	}
}

// enqueue adds a request to the chain. A quarter of the queue never goes by
// unsignaled, so whoever waits for a slot has a completion coming.
func (q *QueuePair) enqueue(op ibv.Op, flags ibv.SendFlags, list []ibv.SGE, slot slot) {
	s := &q.sends
	if s.inFlight.Unsignaled++; slot.Signaled || s.inFlight.Unsignaled > s.slots.Cap()/4 {
		slot.Signaled, s.inFlight.Unsignaled = true, 0
		flags |= ibv.SendSignaled
	}
	id, _ := s.slots.Allocate(slot)
	s.inFlight.add(slot, 1)
	r := &s.chain[s.chained]
	r.ID, r.Op, r.Flags, r.List = q.sendID(id), op, flags, list
	s.chained++
}

func (q *QueuePair) sendID(id ring.ID) uint64 { return sendBit | uint64(q.serial)<<32 | uint64(id) }

// post rings the doorbell for the chain.
func (q *QueuePair) post() { q.endPost(q.qp.PostSend(q.sends.chain[:q.sends.chained])) }

func (q *QueuePair) endPost(posted int, err error) {
	s := &q.sends
	if err != nil {
		for range s.chained - posted {
			undone, _ := s.slots.Undo()
			undone.Data = false // so that it stays unconfirmed
			q.retire(undone)
		}
		q.Fail(failure.OfPost(err))
	}
	s.chained = 0
}

func (q *QueuePair) retire(s slot) {
	q.sends.inFlight.add(s, -1)
	if s.buffer != nil {
		q.device.pools.Send.Put(s.buffer)
	}
}
