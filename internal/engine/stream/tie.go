package stream

import (
	"errors"
	"time"

	"github.com/rsock-go/rnet/internal/engine/failure"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

// A stream that was dialed with a tag can be tied to an anchor. It is then one
// carrier of a connection of network tcp, whose calls are those of this file,
// tiedread.go, tiedwrite.go and notes.go. docs/anchor.md says what they send.

// ErrDiverted ends a call on a tied stream that its connection must take over.
var ErrDiverted = errors.New("the path cannot serve the call")

// A tie is the state that only a stream with a tag has.
type tie struct {
	tag []byte
	// changed is nil until Tie.
	changed  func()
	released chan struct{}

	// seeks and cuts wait for the reader.
	seeks []seek
	cuts  []Cut
	// notes wait for the connection.
	notes []byte
	// latest is the last seek to have arrived, if sought, and reached the highest offset before it.
	latest  seek
	reached uint64
	sought  bool
	// interrupted ends the reader's next wait, and shut every later call.
	interrupted, shut bool
	// lost is set at the end, if bytes that the peer counts as delivered may be missing.
	lost bool

	// invited and portDown are news that Status has not yet reported.
	invited, portDown bool
	peerYielded       bool
	// sole says that the peer has no other carrier.
	sole bool
	// asked is the place among the messages sent of one whose answer is awaited, or zero.
	asked uint64
	// wantsRoom says that a call which does not wait has found none.
	wantsRoom bool
	// deliveries counts the times that the device has completed data.
	deliveries uint64
	// heard is the count of completions at the last Sound.
	heard uint64
	// used is about when data last passed: a run of writes ends in a pause at one
	// end and a question at the other. In a long run, updates show it.
	// Where the device publishes, only the count of bytes received does.
	used              time.Time
	updates, received uint64
}

func (t *tie) notify() {
	if t != nil && t.changed != nil {
		t.changed()
	}
}

func (s *Stream) tied() bool { return s.out.kept != nil }

// Tag is that of the stream's [Setup].
func (s *Stream) Tag() []byte {
	if s.tie == nil {
		return nil
	}
	return s.tie.tag
}

// Released is closed once a stream with a tag has ended, and its device has everything back.
func (s *Stream) Released() <-chan struct{} { return s.tie.released }

// Tie ends the use of Read and Write. changed is called, with the stream's lock
// held, whenever Status has news or a call that found no room may succeed.
func (s *Stream) Tie(changed func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tie.changed = changed
	s.setExpendable(true)
	s.markUsed()
	s.out.kept, s.out.diverted = newKept(&s.qp), true
}

// Status is what a connection needs to know of its path.
type Status struct {
	// Cause is nil until the stream has ended. Lost then says that the path has
	// dropped bytes, or that the peer broke the protocol.
	Cause error
	Lost  bool
	// Draining says that the stream has stopped, and its cause is yet to come.
	Draining bool
	// PeerClosed and PeerYielded say why the peer has left, or is about to.
	PeerClosed, PeerYielded bool
	// Shed is why either end has given up the whole device, if one has.
	Shed error
	// Invited and PortDown are each reported once.
	Invited, PortDown bool
	HasNotes          bool

	// Progress changes whenever the peer or its device confirms something, and
	// Offset whenever bytes are posted.
	Progress, Offset uint64
	// Waiting says that bytes are unacknowledged or wait for room, Starved that
	// they wait for credits, and Asking that Ask has had no answer.
	Waiting, Starved, Asking bool
	// DeviceBusy says that the device has not completed what it was given.
	DeviceBusy bool
	// HasAll says that the peer has acknowledged every byte, those that were recalled too.
	HasAll bool
}

// Status describes a tied stream.
func (s *Stream) Status() Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	t, blocked := s.tie, s.tie.wantsRoom || s.writer.Waiting()
	status := Status{
		Lost: t.lost, Draining: s.qp.State() == queuepair.Draining,
		PeerClosed: s.closing.peerClosed, PeerYielded: t.peerYielded, Invited: t.invited, PortDown: t.portDown, HasNotes: len(t.notes) > 0,
		Progress: s.out.answered() + t.deliveries, Offset: s.out.kept.offset, Waiting: blocked || !s.out.settled(),
		Starved: blocked && !s.out.hasCredit(), Asking: t.asked != 0, DeviceBusy: s.qp.InFlight().Signaled > 0,
	}
	status.HasAll = s.out.canPost() && s.out.coalesced == nil && s.out.answered() >= s.out.lastData
	if s.qp.State() >= queuepair.Draining {
		status.Shed = WasShed(s.qp.Device())
	}
	if t.invited, t.portDown = false, false; s.qp.State() == queuepair.Ended {
		status.Cause = s.qp.Cause().Err()
	}
	return status
}

// Ask has the peer acknowledge all that was sent, unless it has been asked already.
func (s *Stream) Ask() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ask()
}

// AskAnew is Ask, but replaces a question that is still open. Its answer shows that
// the peer has had the credits for all that has arrived by now.
func (s *Stream) AskAnew() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.out.canPost() {
		s.tie.asked = 0
	}
	s.ask()
}

// AskAgain is Ask, but follows a question that is still open with a probe. The peer's
// device may have taken the question, and then have gone without a word.
func (s *Stream) AskAgain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tie.asked != 0 {
		s.qp.Probe()
	}
	s.ask()
}

// Sound calls for a sign of life from the peer's device. It reports whether one has
// come since the last call. Any completion is one, since no path is on iWARP.
func (s *Stream) Sound() (heard bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	completions := &s.qp.Counts.Completions
	if *completions == s.tie.heard { // it may only be that nobody has polled
		s.mu.Unlock()
		s.qp.CatchUp()
		s.mu.Lock()
	}
	heard, s.tie.heard = *completions != s.tie.heard, *completions
	s.qp.Probe()
	return heard
}

func (s *Stream) ask() {
	if s.tie.asked == 0 && s.out.canPost() {
		s.tie.asked = s.out.messagesSent + 1
		s.out.flagsOwed |= flagAsk
		s.out.advance()
	}
}

func (s *Stream) takeTiedFlags(flags wire.Flags) {
	t := s.tie
	if flags&flagAsk != 0 {
		s.out.confirmationOwed, t.used = true, time.Now()
	}
	t.peerYielded = t.peerYielded || flags&flagYielded != 0
	if flags&flagSole != 0 {
		t.sole = true
		s.setExpendable(false)
	}
	if flags&flagInvite != 0 {
		t.invited = true
		t.notify()
	}
}

// tiedCompletions is OnCompletions' part for a tied stream.
func (s *Stream) tiedCompletions(delivered bool) {
	t := s.tie
	if delivered {
		t.deliveries++
	}
	if updates := s.qp.Counts.UpdatesAlone; updates != t.updates && s.out.kept.publisher == nil {
		t.updates, t.used = updates, time.Now()
	}
	s.trimKept()
	answered := t.asked != 0 && s.out.answered() >= t.asked
	if answered {
		t.asked = 0
	}
	if answered || t.wantsRoom && s.out.writable() {
		t.wantsRoom = false
		t.notify()
	}
	if len(t.seeks) > 0 {
		s.wake(&s.reader)
	}
}

// drainTie lets the connection take its bytes back, however long the teardown is.
func (s *Stream) drainTie() {
	if s.divert(); s.tie.wantsRoom || !s.out.settled() {
		s.tie.notify()
	}
}

// endTie follows the stream's last message.
func (s *Stream) endTie() {
	_, violation := errors.AsType[*failure.ProtocolError](s.qp.Cause().Err())
	publisher := s.qp.Publisher()
	s.tie.lost = violation || publisher != nil && !publisher.Intact()
	if s.tied() {
		s.out.kept.spill()
	}
	s.tie.notify()
}

// OnPortDown lets a connection leave the path without waiting for its retries to run out.
func (s *Stream) OnPortDown() {
	if s.tie != nil {
		s.tie.portDown = true
		s.tie.notify()
	}
}

// IdleSince returns about when data last passed, or false while some is under way.
func (s *Stream) IdleSince() (time.Time, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.out.kept.publisher != nil && s.tie.received != s.qp.Counts.BytesReceived {
		s.markUsed()
	}
	return s.tie.used, s.out.diverted && s.out.settled() && s.out.canPost()
}

func (s *Stream) markUsed() { s.tie.used, s.tie.received = time.Now(), s.qp.Counts.BytesReceived }

// DeclareSole is Ask, and tells the peer that the connection cannot do without this stream.
func (s *Stream) DeclareSole() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setExpendable(false)
	s.out.flagsOwed |= flagSole
	s.ask()
	s.out.advance()
}

// IsSole reports whether the peer has called DeclareSole.
func (s *Stream) IsSole() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.tie.sole
}

// Yield tells the peer that the queue pair is wanted elsewhere, and disconnects.
// What has arrived can still be read.
func (s *Stream) Yield() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.out.leave(flagYielded)
	s.wake(&s.writer)
}

// Drop disconnects at once. What has arrived can still be read.
func (s *Stream) Drop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.qp.Fail(failure.ErrClosed)
}

// Shut diverts every Read and Write, since the program has closed the connection.
func (s *Stream) Shut() {
	s.qp.CatchUp() // bytes that wait in the CQ are unread too
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tie.shut, s.out.diverted = true, true
	s.out.flagsOwed |= flagClosed
	s.wakeAll()
}

// Leave closes a tied stream, with no FIN unless CloseWrite has sent one. It
// waits briefly, and reports whether the peer's device has had everything.
func (s *Stream) Leave() (delivered bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.closed {
		return false
	}
	if s.startClose(); s.qp.State() == queuepair.Open {
		s.awaitDelivery()
	}
	return errors.Is(s.qp.Cause().Err(), failure.ErrClosed) && !s.closing.orphaned
}
