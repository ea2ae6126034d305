package stream

import (
	"encoding/binary"
	"errors"
	"os"
	"syscall"

	"github.com/rsock-go/rnet/internal/engine/progress"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
)

// maxMarks bounds the seeks, and the cuts, that wait for the reader. An honest
// peer leaves at most two seeks, and a cut for each and for the one before them.
const maxMarks = 4

// A seek names the connection's offset of the stream's byte at place.
type seek struct{ place, offset uint64 }

// A Cut is the payload of a message of that name.
type Cut struct {
	Position uint64
	Marker   byte
}

// takeMark takes a seek or a cut.
func (s *Stream) takeMark(isSeek bool, payload []byte) error {
	t, number := s.tie, binary.LittleEndian.Uint64(payload)
	if len(t.seeks) == maxMarks || len(t.cuts) == maxMarks {
		return errors.New("too many seeks or cuts that the reader has not invited")
	}
	if isSeek {
		arrived, _ := s.in.window.Offsets()
		t.reached, t.latest, t.sought = s.reached(), seek{arrived, number}, true
		t.seeks = append(t.seeks, t.latest)
	} else {
		t.cuts = append(t.cuts, Cut{number, payload[seekSize]})
	}
	return nil
}

// reached is the highest offset of the connection that bytes have arrived up to.
func (s *Stream) reached() uint64 {
	t := s.tie
	arrived, _ := s.in.window.Offsets()
	if !t.sought || arrived == t.latest.place {
		return t.reached
	}
	return max(t.reached, t.latest.offset+arrived-t.latest.place)
}

// Intake returns how many bytes have been read or skipped, and the highest offset
// of the connection that bytes have arrived up to.
func (s *Stream) Intake() (taken, reached uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.qp.Counts.BytesReceived - uint64(s.in.window.Unread()), s.reached()
}

// beforeSeek returns how many of n unread bytes come before the next seek.
func (s *Stream) beforeSeek(n int) int {
	if len(s.tie.seeks) == 0 {
		return n
	}
	_, consumed := s.in.window.Offsets()
	return int(min(uint64(n), s.tie.seeks[0].place-consumed))
}

// A Front is what a tied stream has for its reader next. At most one of the
// first four is set.
type Front struct {
	Seek, Bytes, Fin, Ended bool
	// Lost says that published bytes are missing, or the peer broke the protocol.
	Lost bool
	// Cuts have come since the last look.
	Cuts []Cut
}

// Look shows the front. It sees all that the peer counted as delivered before the call.
func (s *Stream) Look() (front Front) {
	if s.out.kept.publisher != nil {
		s.qp.CatchUp()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	front.Cuts, s.tie.cuts = s.tie.cuts, nil
	ended := s.qp.State() == queuepair.Ended
	publisher := s.out.kept.publisher
	front.Lost = s.tie.lost || !ended && publisher != nil && !publisher.Intact()
	switch {
	case s.beforeSeek(1) == 0:
		front.Seek = true
	case !s.in.inbox.empty():
		front.Bytes = true
	case s.in.finReceived:
		front.Fin = true
	default:
		front.Ended = ended
	}
	return front
}

// Ended reports whether the stream has had its last message.
func (s *Stream) Ended() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.qp.State() == queuepair.Ended
}

// HasMarks reports whether a seek or a cut waits for the reader.
func (s *Stream) HasMarks() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.tie.seeks)+len(s.tie.cuts) > 0
}

// HasFIN reports whether the peer's FIN has arrived.
func (s *Stream) HasFIN() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.in.finReceived
}

// TakeSeek removes the seek at the front, and returns its offset.
func (s *Stream) TakeSeek() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	first := s.tie.seeks[0]
	s.tie.seeks = s.tie.seeks[1:]
	return first.offset
}

// Invite lets the peer move to the path.
func (s *Stream) Invite() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.out.flagsOwed |= flagInvite
	s.out.advance()
}

// Interrupt diverts the reader that waits, or else the next that would.
func (s *Stream) Interrupt() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tie.interrupted = true
	s.wake(&s.reader)
}

// tiedReadError returns nil if the inbox has bytes for the caller.
func (s *Stream) tiedReadError() error {
	t := s.tie
	switch {
	case t.shut || len(t.seeks) > 0 && s.beforeSeek(1) == 0:
		return ErrDiverted
	case s.readDeadline.expired:
		return os.ErrDeadlineExceeded
	case !s.in.inbox.empty():
		return nil
	case t.interrupted || s.in.finReceived || s.qp.State() == queuepair.Ended:
		t.interrupted = false
		return ErrDiverted
	}
	return errWouldBlock
}

// ReadTied is Read up to the next seek. With an empty p it only waits for bytes.
// Calls of it, Skip and PeekTied must not overlap.
func (s *Stream) ReadTied(p []byte) (n int, err error) {
	p = p[:min(len(p), progress.BatchSize*s.qp.Sizes().Payload())]
	s.mu.Lock()
	s.in.reading = true
	for err = s.tiedReadError(); err == errWouldBlock; err = s.tiedReadError() { //nolint:errorlint // never wrapped
		s.wait(&s.reader)
	}
	if err == nil && len(p) > 0 {
		if n = s.in.copyOut(p[:s.beforeSeek(len(p))], &s.mu.Mutex, s.qp.Poller()); n == 0 {
			err = os.NewSyscallError("read", syscall.EFAULT)
		}
		s.reopenWindow()
	}
	s.in.reading = false
	s.mu.Unlock()
	return n, err
}

// Take is ReadTied that never waits, whatever the deadline. It gives 0 if p faults.
func (s *Stream) Take(p []byte) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.in.copyOut(p[:s.beforeSeek(len(p))], &s.mu.Mutex, s.qp.Poller())
	s.reopenWindow()
	return n
}

// CatchUp takes in what the device has delivered, though nobody waits for it.
func (s *Stream) CatchUp() { s.qp.CatchUp() }

// Skip drops up to limit of the bytes at the front, whatever the deadline.
func (s *Stream) Skip(limit uint64) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.in.inbox.empty() {
		return 0
	}
	first := s.in.inbox.first()
	n := s.beforeSeek(int(min(limit, uint64(len(first.data)))))
	if first.data = first.data[n:]; len(first.data) == 0 {
		s.in.free(s.in.inbox.pop())
	}
	s.in.consumed(n)
	s.reopenWindow()
	return n
}

// awaitTiedBytes is the wait of ReadTied.
func (s *Stream) awaitTiedBytes() error { return s.awaitReadable((*Stream).tiedReadError) }

// PeekTied is Peek up to the next seek. The caller goes on to Release the serial.
// It lends nothing if fewer than least bytes lie together.
func (s *Stream) PeekTied(least int) (bytes []byte, serial uint64, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.awaitTiedBytes(); err != nil || s.beforeSeek(len(s.in.inbox.first().data)) < least {
		return nil, 0, err
	}
	if !s.in.lendFirst() {
		s.in.spill()
	}
	s.in.loan.piece = s.in.inbox.pop()
	data := s.in.loan.piece.data
	data = data[:s.beforeSeek(len(data))]
	return data, s.in.loan.Lend(data), nil
}
