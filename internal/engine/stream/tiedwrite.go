package stream

import (
	"encoding/binary"

	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// WriteTied is Write from Open until Divert, Pause or Recall. Where the device
// publishes, it returns only once it has. Calls must not overlap.
func (s *Stream) WriteTied(p []byte) (int, error) {
	s.mu.Lock()
	n, err := s.write(p)
	if err == nil && s.out.kept.awaitsPublishing() {
		err = s.awaitPublishing()
	}
	s.unlockAfterWrite()
	return n, err
}

func (s *Stream) awaitPublishing() error {
	for s.trimKept(); s.out.kept.holds(); {
		if err := s.writeError(); err != nil {
			return err
		}
		if s.wait(&s.writer); s.out.diverted {
			return ErrDiverted // Recall too leaves nothing kept
		}
	}
	return nil
}

// CommitTied ends a loan of Borrow. It sends the first n bytes where they lie if
// it can, and then ends as WriteTied does. Else it passes them to write.
func (s *Stream) CommitTied(serial uint64, n int, write func([]byte) (int, error)) (int, error) {
	s.mu.Lock()
	block, err := s.out.endBorrow(serial, n)
	if block == nil && err == nil {
		return s.commitTied(s.out.loan.takePiece(), n, write)
	}
	if s.mu.Unlock(); err != nil {
		return 0, err
	}
	defer block.Free()
	return write(block.Bytes[:n])
}

// commitTied releases s.mu.
func (s *Stream) commitTied(p piece, n int, write func([]byte) (int, error)) (_ int, err error) {
	sent := s.writeError() == nil && s.out.sendLent(p, n)
	if sent && s.out.kept.awaitsPublishing() {
		err = s.awaitPublishing()
	}
	s.unlockAfterWrite()
	if sent {
		return n, err
	}
	n, err = write(p.data[:n])
	s.mu.Lock()
	defer s.mu.Unlock()
	s.out.freeLent(p)
	return n, err
}

// Open lets WriteTied and Borrow through, unless the stream is ending.
func (s *Stream) Open() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.out.diverted = s.tie.shut || !s.out.takesData()
	return !s.out.diverted
}

// Divert undoes Open, and ends a WriteTied that waits.
func (s *Stream) Divert() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.divert()
}

func (s *Stream) divert() {
	s.out.diverted = true
	s.wake(&s.writer)
	s.wake(&s.closer)
}

// Pause undoes Open if the peer has every byte and no writer waits. It then
// returns the offset after the last.
func (s *Stream) Pause() (offset uint64, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trimKept()
	if s.markUsed(); !s.out.settled() || s.writer.Waiting() {
		return 0, false
	}
	s.out.diverted = true
	return s.out.kept.offset, true
}

// AwaitAcknowledgement waits until the peer has every byte, or for a Divert or a
// Recall. It may return sooner, and reports false if the stream is ending.
func (s *Stream) AwaitAcknowledgement() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.trimKept(); !s.out.settled() && s.out.canPost() {
		s.ask()
		s.wait(&s.closer)
	}
	return s.out.settled() || s.out.canPost()
}

// Recall undoes Open. It returns the offset after the last byte that the stream
// was given, and those before it that the peer has not acknowledged.
func (s *Stream) Recall() (offset uint64, unacknowledged []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.divert()
	s.tie.wantsRoom = false
	if s.out.coalesced != nil && s.out.canPost() {
		s.out.sendCoalesced()
	}
	s.out.end()
	s.trimKept()
	return s.out.kept.offset, s.out.kept.takeAll()
}

// Offset is that after the last byte which the stream has posted.
func (s *Stream) Offset() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.out.kept.offset
}

// Seek names the offset of the next byte, if there is room now.
func (s *Stream) Seek(offset uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.roomForMark() {
		return false
	}
	var payload [seekSize]byte
	binary.LittleEndian.PutUint64(payload[:], offset)
	s.out.sendMark(msgSeek, payload[:])
	s.out.kept.offset = offset
	return true
}

// ProposeCut sends cut and the start of p, which must not fault, or else nothing.
func (s *Stream) ProposeCut(cut Cut, p []byte) (n int) {
	s.mu.Lock()
	defer s.unlockAfterWrite()
	if !s.roomForMark() || s.out.window.Room() == 0 {
		s.tie.wantsRoom = true
		return 0
	}
	var payload [cutSize]byte
	binary.LittleEndian.PutUint64(payload[:], cut.Position)
	payload[seekSize] = cut.Marker
	if s.out.sendMark(msgCut, payload[:]); !s.out.canPost() {
		return 0
	}
	if n, _ = s.out.accept(p, false); n == 0 { // for want of a buffer
		n = min(len(p), s.out.maxShort, s.out.window.Room())
		s.out.sendShort(p[:n])
	}
	return n
}

// TryWrite sends as much of p, which must not fault, as there is room for now.
// It works before Tie too.
func (s *Stream) TryWrite(p []byte) (n int) {
	s.mu.Lock()
	defer s.unlockAfterWrite()
	for accepted := 1; accepted > 0 && n < len(p) && s.out.takesData(); n += accepted {
		accepted, _ = s.out.accept(p[n:], false)
	}
	s.tie.wantsRoom = n < len(p)
	return n
}

// roomForMark reports whether a seek or a cut, and data after it, can go now.
func (s *Stream) roomForMark() bool {
	if !s.out.takesData() {
		return false
	}
	if s.out.coalesced != nil {
		s.out.sendCoalesced()
	}
	room := s.hasSpareRoom()
	if s.tie.wantsRoom = !room; !room {
		s.ask() // the peer need not return a single credit unasked
	}
	return room
}

// hasSpareRoom reports whether two messages can go now, whatever the share.
func (s *Stream) hasSpareRoom() bool {
	return s.out.canPost() && s.out.credits.Unreserved() >= 2 && s.qp.FreeSlots() > dataReserve+1
}

// trimKept drops what the peer now has, and wakes whoever waits for that.
func (s *Stream) trimKept() {
	kept := s.out.kept
	if !kept.holds() {
		return
	}
	if kept.trim(s.out.answered(), s.out.canPost()); !kept.holds() {
		s.wake(&s.closer)
		if kept.publisher != nil {
			s.wake(&s.writer)
		}
	}
	if kept.awaitsPublishing() {
		s.qp.Probe() // it completes once those before it are published
	}
}

func (s *sender) takesData() bool { return s.canPost() && s.ending == endNone }

// settled reports whether the peer has every byte that was accepted.
func (s *sender) settled() bool { return s.coalesced == nil && !s.kept.holds() }

func (s *sender) sendMark(kind wire.Type, payload []byte) {
	message := s.qp.NextShort(wire.HeaderSize + len(payload))
	copy(message[wire.HeaderSize:], payload)
	s.putHeader(message, kind, credits.Data, len(payload))
	s.qp.PostShort(message, queuepair.Send{})
}

// leave ends a tied stream with a flag, and adds no FIN.
func (s *sender) leave(why wire.Flags) {
	s.flagsOwed |= why
	s.disconnect, s.diverted = true, true
	s.finish(endPosted)
}
