// Package wire encodes and checks what the two ends of a stream send each
// other. docs/protocol.md is its specification.
package wire

import (
	"encoding/binary"
	"fmt"
)

var order = binary.LittleEndian

// HeaderSize is the length of the header that starts every message.
const HeaderSize = 16

// MaxControl is the length of the longest message that holds no data.
const MaxControl = HeaderSize + 9

// Type is the kind of a message, and Flags say more about it. Package stream
// defines their values. There are nine flags.
type (
	Type  uint8
	Flags uint16
)

// MaxShare is the highest share that a header or a hello can state.
const MaxShare = 1<<7 - 1

// A Grip says how strictly a share holds. One that is unknown counts as Wary.
type Grip uint8

const (
	// Wary lets short writes pass the share. The end has many peers, which may all start at once.
	Wary Grip = iota
	// Loose lets any data pass it, so it only says when to ask for more.
	Loose
	// Firm lets none. Many peers are sending.
	Firm
)

// The length and the grip have three bytes. The share and the ninth flag fill the fourth.
const maxLength, maxGrip, ninthFlag = 1<<22 - 1, 3, 1 << 8

// A Header starts every message.
type Header struct {
	Type  Type
	Flags Flags
	// Credits are returned to the receiver.
	Credits uint16
	// Length is that of the payload.
	Length uint32
	// Share is how many of its credits the receiver may use for data. Zero is all.
	Share uint8
	Grip  Grip
	// Limit is the stream offset up to which the receiver may send.
	Limit uint64
}

// PutHeader encodes a header at the start of b. It takes the fields one by one,
// since a Header has too many to stay in registers.
func PutHeader(b []byte, kind Type, flags Flags, credits uint16, length uint32, share uint8, grip Grip, limit uint64) {
	order.PutUint64(b, uint64(kind)|uint64(uint8(flags))<<8|uint64(credits)<<16|uint64(length)<<32|uint64(grip)<<54|uint64(share)<<56|uint64(flags&ninthFlag)<<55)
	order.PutUint64(b[8:], limit)
}

// Parse decodes the header of a whole message, and checks its length. It reads
// each byte once, since a peer may still be able to change them.
func (h *Header) Parse(message []byte) error {
	if len(message) < HeaderSize {
		return fmt.Errorf("message of %d bytes is shorter than a header", len(message))
	}
	word := order.Uint64(message)
	kind, length := Type(word), uint32(word>>32)&maxLength
	if payload := len(message) - HeaderSize; uint64(length) != uint64(payload) {
		return fmt.Errorf("header gives length %d for a payload of %d bytes", length, payload)
	}
	h.Type, h.Flags, h.Credits, h.Length, h.Limit = kind, Flags(uint8(word>>8))|Flags(word>>55)&ninthFlag, uint16(word>>16), length, order.Uint64(message[8:])
	h.Share, h.Grip = uint8(word>>56)&MaxShare, Grip(word>>54)&maxGrip
	return nil
}
