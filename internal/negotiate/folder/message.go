package folder

import (
	"encoding/binary"
	"net/netip"
)

// A dialer's messages have a kind and a flow.
const (
	// saysComing precedes the TCP connection, and so has no source port.
	saysComing = 'C'
	// saysConnected asks for a greeting, as does saysBare for a dialer that forbids TCP.
	saysConnected, saysBare = 'O', 'B'
	// saysGreeted ends the knock of a dialer that some listener has greeted. The greeting's id
	// takes the place of the flow.
	saysGreeted = 'D'

	addrSize    = 18
	messageSize = 1 + 2*addrSize
)

// A listener's answer is one byte.
const promises, disowns = 'G', 'U'

func encodeMessage(kind byte, f Flow) []byte {
	b := append(make([]byte, 0, messageSize), kind)
	for _, addr := range []netip.AddrPort{f.Source, f.Destination} {
		ip := addr.Addr().As16()
		b = binary.BigEndian.AppendUint16(append(b, ip[:]...), addr.Port())
	}
	return b
}

// decodeMessage returns the kind 0 for anything but a message.
func decodeMessage(b []byte) (kind byte, f Flow) {
	if len(b) != messageSize {
		return 0, f
	}
	addrAt := func(b []byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.BigEndian.Uint16(b[16:]))
	}
	return b[0], Flow{addrAt(b[1:]), addrAt(b[1+addrSize:])}
}

// coming is what a dialer knows of f before it connects.
func (f Flow) coming() Flow {
	return Flow{netip.AddrPortFrom(f.Source.Addr(), 0), f.Destination}
}
