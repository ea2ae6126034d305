package stream

import (
	"errors"
	"fmt"

	"github.com/rsock-go/rnet/internal/engine/buffers"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/rsock/credits"
)

// Versions is the one version of the protocol that this package speaks. The
// handshake turns away a peer with another, so nothing else depends on it.
var Versions = wire.Versions{Min: 2, Max: 2}

// The types of message. A new type needs:
//
//   - Its length in parseMessage.
//   - A case in OnMessage. If the peer may repeat it, that calls takeUpdate, which
//     stops a flood. An answer must not earn the peer more: see takeRetraction.
//   - A case in sender.advance, ahead of those for updates, which posts it with
//     sendControl. If it must not wait behind a coalesced write, it counts in updateDue too.
//   - A new version, since older peers disconnect on it. Raise Max and have
//     sender.agree keep the peer's, or raise Min too. A flag needs none.
const (
	msgOpen wire.Type = iota + 1
	msgData
	msgUpdate
	msgFin
	// The rest are only for a stream with a tag.
	msgSeek
	msgCut
	msgNote
	msgUnknown // and all after it
)

// The payloads of msgSeek and msgCut.
const seekSize, cutSize = 8, wire.MaxControl - wire.HeaderSize

var payloadSizes = [msgUnknown]uint32{msgSeek: seekSize, msgCut: cutSize}

// The flags, which any message may carry. An end ignores those that it does not know.
const (
	// flagBlocked marks the Data that uses up the sender's window.
	flagBlocked wire.Flags = 1 << iota
	// flagRetract makes the header's Limit replace a higher one.
	flagRetract
	// flagRetracted answers flagRetract: no later Data goes past the lower limit.
	flagRetracted
	// flagClosed says that the sender's program will read no more.
	flagClosed
	// flagAsk wants the message's credit back at once. Without a tag, it counts only
	// beside a lower share.
	flagAsk
	// The next three are for a stream with a tag. flagInvite allows the peer one msgSeek.
	flagInvite
	// flagYielded says that the disconnect which follows is no failure.
	flagYielded
	// flagSole says that the sender's anchor has failed, so the stream must not be yielded.
	flagSole
	// flagMore marks the Data that uses up the sender's share.
	flagMore

	flagsOfLeaving = flagClosed | flagYielded
)

// parseMessage decodes the header of a message, and checks it against its type.
func parseMessage(h *wire.Header, message []byte) error {
	err := h.Parse(message)
	switch anyLength := h.Type == msgData || h.Type == msgNote; {
	case err != nil:
		return err
	case h.Type < msgOpen || h.Type >= msgUnknown:
		return fmt.Errorf("unknown message type %d", h.Type)
	case anyLength && h.Length == 0, !anyLength && h.Length != payloadSizes[h.Type]:
		return fmt.Errorf("bad length %d for message type %d", h.Length, h.Type)
	case h.Share > 0 && h.Share < credits.MinShare:
		return fmt.Errorf("share of %d is under the minimum of %d", h.Share, credits.MinShare)
	}
	return nil
}

// OnMessage gives the sender what a header grants, and the receiver the rest.
func (s *Stream) OnMessage(message []byte, b *buffers.Buffer) (kept bool, err error) {
	if !s.out.agreed() {
		return false, errors.New("message before the handshake was over")
	}
	var h wire.Header
	if err := parseMessage(&h, message); err != nil {
		return false, err
	}
	if !s.closing.closed {
		s.peerTimeout.renew() // for checkShare
	} else if h.Credits > 0 && s.out.unconfirmed() {
		s.noteDelivery()
	}
	if err := s.out.takeGrants(&h); err != nil {
		return false, err
	}
	if most, settled := s.out.share.Returned(int(h.Credits)); settled {
		s.qp.SettleShare(most)
		s.out.restateShare()
	}
	s.keepAlive.heard = true

	switch {
	case (h.Type == msgOpen) != (s.backlog != nil):
		err = fmt.Errorf("message type %d out of turn: the dialer opens, first and once", h.Type)
	case s.in.finReceived && h.Type != msgUpdate && h.Type != msgNote:
		err = fmt.Errorf("message type %d after FIN", h.Type)
	case h.Type == msgOpen:
		s.opened()
	case h.Type == msgUpdate:
		err = s.out.takeUpdate(h.Flags)
	case h.Type == msgFin:
		s.in.takeFin()
		s.out.confirmArrival()
	case h.Type == msgData:
		kept, err = s.in.takeData(message[wire.HeaderSize:], h.Flags&flagBlocked != 0, b, &s.qp)
	case s.tie == nil:
		err = fmt.Errorf("unknown message type %d", h.Type)
	case h.Type == msgNote:
		err = s.takeNote(message[wire.HeaderSize:])
	default:
		err = s.takeMark(h.Type == msgSeek, message[wire.HeaderSize:])
	}
	if err == nil && h.Flags != 0 {
		s.takeFlags(&h)
	}
	return kept, err
}

// takeFlags comes after the message's own data, which flagRetracted does not bind.
func (s *Stream) takeFlags(h *wire.Header) {
	if h.Flags&flagRetract != 0 {
		s.out.takeRetraction(h.Limit)
	}
	if h.Flags&flagRetracted != 0 {
		s.in.window.retracted()
	}
	if h.Flags&flagClosed != 0 {
		s.closing.peerClosed = true
		s.out.confirmArrival()
	}
	if h.Flags&flagMore != 0 && h.Type == msgData {
		s.qp.GrowShare()
		s.out.restateShare()
	}
	if s.tie != nil {
		s.takeTiedFlags(h.Flags)
	}
}
