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

// Type is the kind of a message.
type Type uint8

// The messages. Only Data has a payload, and it always has one.
const (
	Open Type = iota + 1
	Data
	Update
	Fin
)

// Flags say more about a message. An end ignores those that it does not know.
type Flags uint8

const (
	// Blocked marks the Data that uses up the sender's window.
	Blocked Flags = 1 << iota
	// Retract makes the header's Limit replace a higher one.
	Retract
	// Retracted answers Retract: no later Data goes past the lower limit.
	Retracted
	// Closed says that the sender's program will read no more.
	Closed
)

// A Header starts every message.
type Header struct {
	Type  Type
	Flags Flags
	// Credits are returned to the receiver.
	Credits uint16
	// Length is that of the payload.
	Length uint32
	// Limit is the stream offset up to which the receiver may send.
	Limit uint64
}

// Put encodes h at the start of b.
func (h Header) Put(b []byte) { PutHeader(b, h.Type, h.Flags, h.Credits, h.Length, h.Limit) }

// PutHeader is [Header.Put] for the hot path: a Header has too many fields to
// stay in registers.
func PutHeader(b []byte, kind Type, flags Flags, credits uint16, length uint32, limit uint64) {
	order.PutUint64(b, uint64(kind)|uint64(flags)<<8|uint64(credits)<<16|uint64(length)<<32)
	order.PutUint64(b[8:], limit)
}

// Parse decodes and checks the header of a whole message. It reads each
// byte once, since a peer may still be able to change them.
func (h *Header) Parse(message []byte) error {
	if len(message) < HeaderSize {
		return fmt.Errorf("message of %d bytes is shorter than a header", len(message))
	}
	word := order.Uint64(message)
	kind, length := Type(word), uint32(word>>32)
	switch payload := len(message) - HeaderSize; {
	case kind < Open || kind > Fin:
		return fmt.Errorf("unknown message type %d", kind)
	case uint64(length) != uint64(payload):
		return fmt.Errorf("header gives length %d for a payload of %d bytes", length, payload)
	case (kind == Data) != (payload > 0):
		return fmt.Errorf("bad length %d for message type %d", payload, kind)
	}
	h.Type, h.Flags, h.Credits, h.Length, h.Limit = kind, Flags(word>>8), uint16(word>>16), length, order.Uint64(message[8:])
	return nil
}
