package stream

import (
	"sync/atomic"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// This file has the data that goes straight to the peer's memory, on an [ibv.DirectQP].

// claimedWrite is the size from which Write copies without the stream's lock, which
// the dispatch of a whole completion queue may be waiting for.
const claimedWrite = 16 << 10

// writeAtOnce is the size up to which a lock costs much beside the copy.
const writeAtOnce = 2 << 10

// direct returns the QP, or nil. It is nil too while bytes are coalesced, which
// a message would pass, or kept: those that are published are not, and would leave a gap.
func (s *sender) direct() ibv.DirectQP {
	if s.coalesced != nil || s.kept != nil && s.kept.holds() {
		return nil
	}
	return s.qp.Direct()
}

// keepUnless keeps the data of the last message for a tied stream, unless it is published.
func (s *sender) keepUnless(delivery ibv.Delivery, data []byte) {
	switch {
	case s.kept == nil:
	case delivery == ibv.Published:
		s.kept.offset += uint64(len(data))
	default:
		s.kept.add(data, nil, s.messagesSent)
	}
}

// sendDirect sends data as one message if the device takes it at once. The sender
// has the window and the credit for it.
func (s *sender) sendDirect(data []byte) ibv.Delivery {
	qp := s.direct()
	if qp == nil {
		return ibv.NotSent
	}
	header, before := s.qp.NextShort(wire.HeaderSize), s.window
	s.window.Spend(len(data))
	window := s.draftHeader(header, msgData, len(data))
	delivery := qp.TrySend(header, data)
	if delivery == ibv.NotSent {
		s.window = before
	} else {
		s.commitHeader(msgData, credits.Data, len(data), window)
		s.keepUnless(delivery, data)
	}
	return delivery
}

// MayWriteAtOnce reports whether a write of n bytes is one for WriteAtOnce. The stream is tied.
func (s *Stream) MayWriteAtOnce(n int) bool { return n <= writeAtOnce && s.out.kept.publisher != nil }

// WriteAtOnce sends all of p or nothing, and never waits. It may overlap WriteTied,
// whose caller clears free first. If the bytes are sent and not safe, a WriteTied of
// none waits for that.
func (s *Stream) WriteAtOnce(p []byte, free *atomic.Pointer[Stream]) (sent, safe bool) {
	if len(p) == 0 || len(p) > writeAtOnce {
		return false, false
	}
	delivery := ibv.NotSent
	s.mu.Lock()
	if free.Load() == s && s.writeError() == nil && s.out.writable() && len(p) <= min(s.out.window.Room(), s.out.maxShort) {
		delivery = s.out.sendDirect(p)
	}
	watch := delivery != ibv.NotSent && s.reader.Asleep() && s.qp.Poller().ExpectAnswer()
	s.mu.Unlock()
	if watch {
		s.qp.Poller().EnsureWatched()
	}
	return delivery != ibv.NotSent, delivery == ibv.Published
}

// takeClaim returns room for a full message, or nil. The sender is writable. Another
// user gets no sight of a loan, whose bytes may be read back or never sent.
func (s *sender) takeClaim(forLoan bool) ibv.Claim {
	if qp := s.direct(); qp != nil && (!forLoan || qp.SameUser()) {
		return qp.Claim(wire.HeaderSize + s.maxPayload)
	}
	return nil
}

// claimed reports whether a piece from lend lies in the sender's claim.
func (p piece) claimed() bool { return p.buffer == nil && p.block == nil }

// sendClaim sends the n bytes of data in c, if they can go now.
func (s *sender) sendClaim(c ibv.Claim, n int) bool {
	if n == 0 || n > s.window.Room() || !s.writable() || s.direct() == nil {
		return false
	}
	message, before := c.Bytes()[:wire.HeaderSize+n], s.window
	s.window.Spend(n)
	window := s.draftHeader(message, msgData, n)
	delivery := c.TrySend(len(message))
	if delivery == ibv.NotSent {
		s.window = before
		return false
	}
	s.commitHeader(msgData, credits.Data, n, window)
	s.keepUnless(delivery, message[wire.HeaderSize:])
	return true
}

// writeClaimed sends one message from the start of p, and releases the lock for the
// copy. If it sends none and has no error, accept will find out why.
func (s *Stream) writeClaimed(p []byte) (int, error) {
	if p = p[:min(len(p), s.out.maxPayload, s.out.window.Room())]; len(p) < claimedWrite || !s.out.writable() {
		return 0, nil
	}
	c := s.out.takeClaim(false)
	if c == nil {
		return 0, nil
	}
	defer c.Release()
	s.mu.Unlock()
	n, ok := s.qp.Poller().Copy(c.Bytes()[wire.HeaderSize:], p)
	s.mu.LockInTurn()
	if err := s.writeError(); err != nil || !ok || !s.out.sendClaim(c, n) {
		return 0, err
	}
	return n, nil
}
