package stream

import (
	"cmp"
	"math"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/queuepair"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// Each kind of request leaves slots of the send queue for the more urgent. FIN,
// or the probe that ends a reset, takes the last.
const (
	updateReserve = queuepair.ProbeReserve + 1
	dataReserve   = updateReserve + 1
)

const defaultWriteBuffer = 2 << 20

// An ending is how far the outgoing direction has been shut.
type ending uint8

const (
	endNone ending = iota
	// endFin and endReset wait to post the last request: FIN, or a probe whose
	// completion shows that the data before it arrived.
	endFin
	endReset
	endPosted
)

// A sender is the outgoing half of a stream. This file has its control messages
// and its end, and senddata.go the program's bytes.
type sender struct {
	qp *queuepair.QueuePair
	flowControl

	// maxPayload and maxShort are the most data in any message, and in a short one.
	maxPayload, maxShort int
	// writeBuffer bounds the memory of the buffers in flight.
	writeBuffer int
	// delay signals every data message, so that later writes coalesce behind it.
	delay bool

	// coalesced collects small writes behind a signaled send. It has a credit and a
	// slot waiting, since nothing else is posted before it.
	coalesced    *buffers.Buffer
	coalescedLen int

	loan lentPiece
	// claim is the peer's buffer that a loan lies in, if one does.
	claim ibv.Claim
	// onOffer hears the send pool, offered is what it brought, and queued says
	// that the pool owes a call.
	onOffer func(*buffers.Buffer)
	offered *buffers.Buffer
	queued  bool
	// shortCommits counts the program's last loans that were short, up to shortRun.
	shortCommits uint8

	// kept is nil until the stream is tied. diverted then ends every write.
	kept     *kept
	diverted bool

	ending ending
	// disconnect closes the queue pair once the end has been confirmed.
	disconnect bool
	// lastMessage is the place of sendLast's among the messagesSent, or zero.
	lastMessage uint64
}

func (s *sender) init(setup *Setup, qp *queuepair.QueuePair, incoming *window, onOffer func(*buffers.Buffer)) {
	s.qp, s.incoming, s.onOffer = qp, incoming, onOffer
	s.counter = dataCounter{&qp.Counts, setup.Preamble.Sent}
	s.writeBuffer, s.updatesAllowed = cmp.Or(setup.WriteBuffer, defaultWriteBuffer), firstUpdates
}

// held counts the program's bytes that wait to be posted, or are kept until the peer has them.
func (s *sender) held() (n int) {
	if s.coalesced != nil {
		n = s.coalescedLen
	}
	if s.kept != nil {
		n += s.kept.size
	}
	return n
}

// agree takes the peer's terms.
func (s *sender) agree(peer wire.Hello) {
	s.credits.Guarded = true // by the stream's lock
	s.credits.Init(s.qp.Credits(), peer.Credits)
	s.credits.KeepTo(peer.Share)
	s.share.Init(&s.credits, s.qp.Share())
	if s.fullShare = uint16(s.qp.Credits()); peer.Loose {
		s.peerGrip = wire.Loose
	}
	s.grip = s.statedGrip()
	s.maxPayload = min(s.qp.Sizes().Segment, peer.Segment) - wire.HeaderSize
	s.maxShort = min(s.qp.MaxShort()-wire.HeaderSize, s.maxPayload)
	_ = s.window.Extend(uint64(peer.Window)) // within the limit, as parsed
}

func (s *sender) agreed() bool { return s.maxPayload > 0 }

func (s *sender) canPost() bool { return s.qp.State() == queuepair.Open }

// open sends the dialer's first message.
func (s *sender) open() { s.sendControl(msgOpen, credits.Data) }

// advance sends whatever has been waiting for a credit, a slot or a completion.
// It is called after anything that may have supplied one, or made an update due.
func (s *sender) advance() {
	if !s.canPost() {
		return
	}
	if s.coalesced != nil {
		if s.qp.InFlight().Signaled > 0 && s.ending == endNone && !s.credits.Allows(credits.Return) && !s.updateDue() {
			return
		}
		s.sendCoalesced()
	}
	if s.ending != endNone {
		s.advanceEnding()
	}
	switch {
	case !s.canPost() || s.qp.FreeSlots() <= updateReserve:
	case s.credits.Allows(credits.Return):
		s.sendControl(msgUpdate, credits.Return)
	case s.updateDue() && s.credits.Allows(credits.Data):
		s.sendControl(msgUpdate, credits.Data)
	}
}

// sendControl posts a message with no payload. If that may have to wait for a
// receive, a probe goes first so that the data before it is confirmed regardless.
func (s *sender) sendControl(kind wire.Type, purpose credits.Purpose) {
	if s.qp.SendsMayWait() && s.qp.InFlight().Unsignaled > 0 && s.unconfirmed() && s.qp.FreeSlots() > queuepair.ProbeReserve {
		s.qp.ChainProbe()
	}
	message := s.qp.NextShort(wire.HeaderSize)
	// The disconnect waits for the completion of any message that ends the stream.
	// That of a question tells a silent path from a peer that is stopped.
	signaled := purpose == credits.Fin || s.flagsOwed&(flagsOfLeaving|flagAsk) != 0
	s.putHeader(message, kind, purpose, 0)
	s.qp.PostShort(message, queuepair.Send{Signaled: signaled})
}

// needsAnswers reports whether only the return of a credit shows that a message
// has arrived. That then holds for the peer too.
func (s *sender) needsAnswers() bool { return s.qp.Attr().CompletesEarly }

// confirmArrival answers the peer's last message, where the device has not.
func (s *sender) confirmArrival() { s.confirmationOwed = s.confirmationOwed || s.needsAnswers() }

// unconfirmed reports whether some data may not have arrived. An unsignaled send
// has no completion of its own, but the return of its credit says as much.
func (s *sender) unconfirmed() bool {
	return (s.qp.InFlight().Data > 0 || s.needsAnswers()) && s.answered() < s.lastData
}

// finish ends the direction after the bytes already accepted, unless it has been ended.
func (s *sender) finish(how ending) {
	if s.ending == endNone {
		s.ending = how
	}
	s.advance()
}

// close is finish, and then a disconnect.
func (s *sender) close(how ending) {
	if s.qp.Attr().HidesFailures {
		s.flagsOwed |= flagClosed // or the peer would take the disconnect for one
	}
	s.disconnect = true
	s.finish(how)
}

// advanceEnding posts the last request, and disconnects once that has arrived.
func (s *sender) advanceEnding() {
	switch {
	case !s.canPost() || s.qp.FreeSlots() == 0:
		return
	case s.ending == endFin && s.credits.Allows(credits.Fin):
		s.sendLast(msgFin)
	case s.ending == endReset && s.needsAnswers() && s.unconfirmed():
		if s.credits.Allows(credits.Fin) {
			s.flagsOwed |= flagClosed // which the peer answers
			s.sendLast(msgUpdate)
		}
	case s.ending == endReset:
		s.ending = endPosted
		s.qp.PostProbe()
	}
	switch {
	case !s.disconnect || !s.canPost() || s.ending != endPosted || s.qp.InFlight().Signaled > 0:
	case s.needsAnswers() && s.answered() < s.lastMessage:
	case s.flagsOwed&flagsOfLeaving == 0:
		s.qp.Close()
	case s.credits.Allows(credits.Fin):
		// Nothing follows that needs a credit. If none is left, the peer owes enough to return them.
		s.sendControl(msgUpdate, credits.Fin)
	}
}

// sendLast posts the message whose arrival shows that of all before it.
func (s *sender) sendLast(kind wire.Type) {
	s.ending = endPosted
	s.sendControl(kind, credits.Fin)
	s.lastMessage = s.messagesSent
}

// end drops what will never be posted.
func (s *sender) end() {
	if s.endWrite(); s.coalesced == nil {
		return
	}
	if s.kept != nil {
		s.kept.add(s.coalesced.Buf[wire.HeaderSize:][:s.coalescedLen], nil, math.MaxUint64)
	}
	s.pool().Put(s.coalesced)
	s.coalesced = nil
}
