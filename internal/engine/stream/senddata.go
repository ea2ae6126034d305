package stream

import (
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/leaf/guarded"
	"github.com/rsock-go/rnet/internal/leaf/loan"
	"github.com/rsock-go/rnet/rsock/credits"
)

func (s *sender) pool() *buffers.SendPool { return &s.qp.Pools().Send }

func (s *sender) canSendData() bool { return s.hasCredit() && s.qp.FreeSlots() > dataReserve }

// writable reports whether a blocked writer could do something now.
func (s *sender) writable() bool {
	return s.canPost() && s.window.Room() > 0 && (s.coalesced != nil || s.canSendData())
}

// countStall counts what a writer is about to wait for.
func (s *sender) countStall() {
	switch counts := &s.qp.Counts; {
	case !s.canPost():
	case s.window.Room() == 0:
		counts.WindowStalls++
	case !s.hasCredit():
		counts.CreditStalls++
	default:
		counts.BufferStalls++
	}
}

// accept takes as much of p as can go without waiting, and reports false if it
// met memory that faults. With coalesce, the bytes may stay behind a signaled
// send for later ones to join them.
func (s *sender) accept(p []byte, coalesce bool) (n int, ok bool) {
	if !s.writable() {
		return 0, true
	}
	p = p[:min(len(p), s.window.Room())]
	if s.coalesced != nil {
		n, ok = s.fill(s.coalesced, s.coalescedLen, p)
		s.countCoalesced(n)
		return n, ok
	}
	long := len(p) > s.maxShort
	// A connection of network tcp must have posted its reply if the program exits.
	coalesce = coalesce && s.qp.InFlight().Signaled > 0 && (s.kept == nil || s.kept.holds())
	if !s.qp.Attr().CopiesOnPost && (long || coalesce) {
		switch b, stuck := s.takeBuffer(long); {
		case b != nil && coalesce:
			return s.startCoalescing(b, p)
		case b != nil:
			return s.sendChain(b, p)
		case long && !stuck:
			return 0, true
		}
	}
	if p = p[:min(len(p), s.maxShort)]; !s.sendShort(p) {
		return 0, false
	}
	return len(p), true
}

// sendShort posts at most maxShort bytes, unless their memory faults.
func (s *sender) sendShort(data []byte) (ok bool) {
	if s.sendDirect(data) != ibv.NotSent {
		return true
	}
	if s.qp.CanPostInPlace() {
		// Only the device can tell whether data faults, so the header is committed afterwards.
		header, before := s.qp.NextShort(wire.HeaderSize), s.window
		s.window.Spend(len(data))
		window := s.draftHeader(header, msgData, len(data))
		if ok = s.qp.PostInPlace(header, data); ok {
			s.commitHeader(msgData, credits.Data, len(data), window)
		} else {
			s.window = before
		}
	} else {
		message := s.qp.NextShort(wire.HeaderSize + len(data))
		if _, ok = guarded.Copy(message[wire.HeaderSize:], data); ok {
			s.window.Spend(len(data))
			s.putHeader(message, msgData, credits.Data, len(data))
			s.qp.PostShort(message, queuepair.Send{Signaled: s.delay, Data: true})
			data = message[wire.HeaderSize:]
		}
	}
	if ok && s.kept != nil {
		s.kept.addShort(data, s.messagesSent, s.canPost())
	}
	return ok
}

// fill copies the start of p into a buffer that has used bytes of data already.
func (s *sender) fill(b *buffers.Buffer, used int, p []byte) (n int, ok bool) {
	return guarded.Copy(b.Buf[wire.HeaderSize+used:wire.HeaderSize+s.maxPayload], p)
}

// fillNew is fill for an empty buffer, which it frees if p faults.
func (s *sender) fillNew(b *buffers.Buffer, p []byte) (n int, ok bool) {
	if n, ok = s.fill(b, 0, p); !ok {
		s.pool().Put(b)
	}
	return n, ok
}

// chain adds the n bytes of data in b, whose window is already spent.
func (s *sender) chain(b *buffers.Buffer, n int, last bool) {
	s.putHeader(b.Buf, msgData, credits.Data, n)
	if s.kept != nil {
		s.kept.add(b.Buf[wire.HeaderSize:][:n], b, s.messagesSent)
	}
	s.qp.ChainBuffer(b, wire.HeaderSize+n, last)
}

// sendChain copies p into b and further buffers, and posts them together.
func (s *sender) sendChain(b *buffers.Buffer, p []byte) (total int, ok bool) {
	n, ok := s.fillNew(b, p)
	for place := 1; n > 0; place++ {
		s.window.Spend(n)
		total += n
		// The next is filled first: whether there is one decides how b is posted.
		var next *buffers.Buffer
		var nextLen int
		if total < len(p) && place < queuepair.ChainLength && s.roomForTwo() {
			if next = s.pool().Take(); next != nil {
				nextLen, ok = s.fillNew(next, p[total:])
			}
		}
		s.chain(b, n, nextLen == 0)
		b, n = next, nextLen
	}
	return total, ok
}

// roomForTwo reports whether another segment could follow the one in hand.
func (s *sender) roomForTwo() bool {
	spare := s.credits.Spare()
	if s.peerGrip == wire.Loose {
		spare = s.credits.Unreserved()
	}
	return spare >= 2 && s.qp.FreeSlots() > dataReserve+1 && s.mayHold(2)
}

// mayHold reports whether the write buffer has room for more buffers in flight.
func (s *sender) mayHold(more int) bool {
	total := s.qp.InFlight().Buffers + more
	return total == 1 || total*s.qp.Sizes().Payload() <= s.writeBuffer
}

func (s *sender) startCoalescing(b *buffers.Buffer, p []byte) (n int, ok bool) {
	if n, ok = s.fillNew(b, p); ok {
		s.coalesced, s.coalescedLen = b, 0
		s.qp.SetUrgent(true)
		s.countCoalesced(n)
	}
	return n, ok
}

func (s *sender) countCoalesced(n int) {
	s.window.Spend(n)
	if s.coalescedLen += n; s.coalescedLen == s.maxPayload {
		s.sendCoalesced()
	}
}

func (s *sender) sendCoalesced() {
	b := s.coalesced
	s.coalesced = nil
	s.qp.SetUrgent(false)
	s.chain(b, s.coalescedLen, true)
}

// takeBuffer returns a buffer, or nil. If one is needed, a completion or onOffer
// is then sure to follow, unless stuck says that there is no point in waiting.
func (s *sender) takeBuffer(needed bool) (b *buffers.Buffer, stuck bool) {
	switch {
	case s.offered != nil:
		b, s.offered = s.offered, nil
	case s.queued || !s.mayHold(1):
	case s.qp.InFlight().Buffers > 0 || !needed:
		// Those who hold a buffer wait for their own, and leave the queue to
		// those who hold none.
		b = s.pool().Take()
	default:
		b, stuck = s.pool().TakeOrQueue(s.onOffer)
		s.queued = b == nil && !stuck
	}
	return b, stuck
}

// takeOffer ends the sender's turn in the send pool's queue. It keeps b, which
// may be nil, only for a writer that waits and can use it.
func (s *sender) takeOffer(b *buffers.Buffer, writerWaits bool) {
	s.queued = false
	switch {
	case b == nil:
	case writerWaits && s.offered == nil && s.writable():
		s.offered = b
	default:
		s.pool().Put(b)
	}
}

// endWrite gives back a buffer that the call has waited for and not used.
func (s *sender) endWrite() {
	if s.offered != nil {
		s.pool().Put(s.offered)
		s.offered = nil
	}
}

// lend finds the memory for a loan, or reports that it has to wait.
func (s *sender) lend(size loan.Size) (p piece, ok bool) {
	if !s.writable() {
		return p, false
	}
	if size.Least > s.maxPayload {
		return s.lendBlock(size), true
	}
	if !s.qp.Attr().CopiesOnPost {
		switch b, stuck := s.takeBuffer(true); {
		case b == nil && !stuck:
			return p, false
		case b == nil:
		case s.pool().Lend(b):
			p = piece{data: b.Buf[wire.HeaderSize:], buffer: b}
		default:
			s.pool().Put(b)
		}
	}
	if p.data == nil && s.claim == nil {
		if s.claim = s.takeClaim(true); s.claim != nil {
			p.data = s.claim.Bytes()[wire.HeaderSize:]
		}
	}
	if p.data == nil {
		return s.lendBlock(size), true
	}
	p.data = p.data[:s.loanLength(size)]
	return p, true
}

// loanLength keeps to what can be sent at once, unless the caller insists on more.
func (s *sender) loanLength(size loan.Size) int {
	return max(min(size.Most, s.maxPayload, s.window.Room()), size.Least)
}

func (s *sender) lendBlock(size loan.Size) piece {
	b := buffers.GetBlock(buffers.MaxBlock)
	return piece{data: b.Bytes[:min(len(b.Bytes), s.loanLength(size))], block: b}
}

// sendLent posts n bytes of a loan where they lie, and frees it, if they can go now.
func (s *sender) sendLent(p piece, n int) bool {
	if p.claimed() {
		sent := s.sendClaim(s.claim, n)
		if sent {
			s.freeLent(p)
		}
		return sent
	}
	if p.buffer == nil || n <= s.maxShort || !s.canPost() {
		return false
	}
	if s.coalesced != nil {
		s.sendCoalesced()
	}
	if n > s.window.Room() || !s.writable() {
		return false
	}
	s.window.Spend(n)
	s.chain(p.buffer, n, true)
	s.pool().EndLoan(p.buffer)
	return true
}

func (s *sender) freeLent(p piece) {
	switch {
	case p.claimed():
		s.claim.Release()
		s.claim = nil
	case p.buffer == nil:
		p.block.Free()
	default:
		s.pool().EndLoan(p.buffer)
		s.pool().Put(p.buffer)
	}
}
