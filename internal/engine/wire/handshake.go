package wire

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/rsock-go/rnet/rsock/credits"
)

const magic = "RNET"

// Limits of a Hello.
const (
	MinSegment = 256
	MaxSegment = 1 << 20
	MaxTag     = 32
)

const (
	// prefixSize covers the magic and the versions, which no version moves.
	prefixSize = 6
	helloSize  = 16

	optionEnd   = 0
	optionTag   = 1
	optionShare = 2
	optionLoose = 3
)

// ErrMagic says that the peer speaks some other protocol.
var ErrMagic = errors.New("peer does not speak the rnet protocol (wrong magic)")

// Versions is a range of protocol versions, both ends included.
type Versions struct{ Min, Max uint8 }

// Negotiate returns the highest version in both ranges.
func (v Versions) Negotiate(peer Versions) (uint8, error) {
	if highest := min(v.Max, peer.Max); highest >= max(v.Min, peer.Min) {
		return highest, nil
	}
	return 0, &VersionError{v, peer}
}

// A VersionError says that two ends have no version in common.
type VersionError struct{ Ours, Peers Versions }

func (e *VersionError) Error() string {
	return fmt.Sprintf("no common protocol version: this end speaks %d to %d, the peer %d to %d",
		e.Ours.Min, e.Ours.Max, e.Peers.Min, e.Peers.Max)
}

func appendPrefix(v Versions) []byte { return append([]byte(magic), v.Min, v.Max) }

func parsePrefix(b []byte) (Versions, error) {
	if len(b) < prefixSize || string(b[:len(magic)]) != magic {
		return Versions{}, ErrMagic
	}
	return Versions{b[4], b[5]}, nil
}

// A Hello is the private data of a request or of its acceptance.
type Hello struct {
	// Versions are those the dialer speaks, or the one the listener chose.
	Versions Versions
	// Credits, Segment and Window are the sender's posted receives, the size of
	// each with its header, and the first limit.
	Credits, Segment, Window int
	// Share is the first that the sender gives, as in a Header.
	Share int
	// Loose is the first share's grip, which is else Wary.
	Loose bool
	// Tag is for whoever listens. It is optional.
	Tag []byte
}

// Marshal encodes h, whose fields must be within their limits.
func (h Hello) Marshal() []byte {
	b := order.AppendUint16(appendPrefix(h.Versions), uint16(h.Credits))
	b = order.AppendUint32(b, uint32(h.Segment))
	b = order.AppendUint32(b, uint32(h.Window))
	if len(h.Tag) > 0 {
		b = append(append(b, optionTag, byte(len(h.Tag))), h.Tag...)
	}
	if h.Share > 0 {
		b = append(b, optionShare, 1, byte(h.Share))
	}
	if h.Loose {
		b = append(b, optionLoose, 0)
	}
	return b
}

// ParseHello decodes and checks private data, which may be padded with zeros.
// The result's Versions are narrowed to the one that both ends will speak.
func ParseHello(b []byte, ours Versions) (Hello, error) {
	offered, err := parsePrefix(b)
	if err != nil {
		return Hello{}, err
	}
	version, err := ours.Negotiate(offered)
	if err != nil {
		return Hello{}, err
	}
	if len(b) < helloSize {
		return Hello{}, fmt.Errorf("handshake of %d bytes is too short", len(b))
	}
	offer, segment, window := order.Uint16(b[6:]), order.Uint32(b[8:]), order.Uint32(b[12:])
	switch {
	case offer < credits.Min:
		return Hello{}, fmt.Errorf("handshake offers %d credits, under the minimum of %d", offer, credits.Min)
	case segment < MinSegment || segment > MaxSegment:
		return Hello{}, fmt.Errorf("handshake gives segment size %d, outside %d to %d", segment, MinSegment, MaxSegment)
	case window == 0 || window > credits.MaxWindow:
		return Hello{}, fmt.Errorf("handshake gives window %d, outside 1 to %d", window, credits.MaxWindow)
	}
	h := Hello{Versions: Versions{version, version}, Credits: int(offer), Segment: int(segment), Window: int(window)}
	err = h.parseOptions(b[helloSize:])
	return h, err
}

func (h *Hello) parseOptions(b []byte) error {
	for len(b) > 0 && b[0] != optionEnd {
		if len(b) < 2 || len(b) < 2+int(b[1]) {
			return fmt.Errorf("handshake option %d is cut short", b[0])
		}
		end := 2 + int(b[1])
		switch value := b[2:end]; {
		case b[0] == optionTag && len(value) > 0:
			h.Tag = bytes.Clone(value)
		case b[0] == optionLoose:
			h.Loose = true
		case b[0] != optionShare:
		case len(value) != 1 || value[0] < credits.MinShare || value[0] > MaxShare:
			return fmt.Errorf("handshake gives share %v, not one byte from %d to %d", value, credits.MinShare, MaxShare)
		default:
			h.Share = int(value[0])
		}
		b = b[end:]
	}
	if len(h.Tag) > MaxTag {
		return fmt.Errorf("handshake tag of %d bytes is over the limit of %d", len(h.Tag), MaxTag)
	}
	return nil
}
