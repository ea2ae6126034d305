package negotiate

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"net/netip"

	"github.com/rsock-go/rnet/internal/engine/stream"
	"github.com/rsock-go/rnet/internal/engine/wire"
)

const (
	tagMagic   = 'A'
	tagVersion = 1
	tagSize    = 32

	addrSize    = 18
	markerSize  = 8
	bindingSize = 1 + 2*addrSize
	nonceSize   = 16
	proofSize   = markerSize + bindingSize + nonceSize

	// msgMatched tells the dialer that its TCP connection has arrived.
	msgMatched = 'M'
	// msgProve allows the listener to write the proof.
	msgProve = 'P'
	// msgIPsec takes the place of either: its sender will stay on TCP.
	msgIPsec = 'I'
)

// What each end has sent and received on a stream by the time that it switches.
var (
	dialerPreamble   = stream.Preamble{Sent: 1 + nonceSize, Received: 1}
	listenerPreamble = stream.Preamble{Sent: 1, Received: 1 + nonceSize}
)

// A flow identifies a TCP connection. A tag has no room for two IPv6 addresses,
// so the destination, which only tells a listener's addresses apart, is a checksum.
type flow struct {
	source      netip.AddrPort
	destination uint32
}

func flowOf(source, destination netip.AddrPort) flow {
	return flow{canonical(source), crc32.ChecksumIEEE(appendAddr(nil, destination))}
}

// An offer is the tag of a stream that offers to replace a flow.
type offer struct {
	flow flow
	// marker is random. It opens the proof, and so sets it apart from data.
	marker [markerSize]byte
}

func (o offer) encode() []byte {
	tag := append(make([]byte, 0, tagSize), tagMagic, tagVersion)
	tag = appendAddr(tag, o.flow.source)
	tag = binary.BigEndian.AppendUint32(tag, o.flow.destination)
	return append(tag, o.marker[:]...)
}

func decodeOffer(tag []byte) (offer, error) {
	switch {
	case len(tag) < 2 || tag[0] != tagMagic:
		return offer{}, wire.RefusedNoOffer
	case tag[1] != tagVersion:
		return offer{}, fmt.Errorf("offer of version %d: %w", tag[1], wire.RefusedOfferVersion)
	case len(tag) != tagSize:
		return offer{}, fmt.Errorf("offer of %d bytes: %w", len(tag), wire.RefusedHandshake)
	}
	ip, port := netip.AddrFrom16([16]byte(tag[2:])).Unmap(), binary.BigEndian.Uint16(tag[18:])
	if ip.IsUnspecified() || ip.IsMulticast() || port == 0 {
		return offer{}, fmt.Errorf("offer without a source: %w", wire.RefusedHandshake)
	}
	return offer{
		flow:   flow{netip.AddrPortFrom(ip, port), binary.BigEndian.Uint32(tag[20:])},
		marker: [markerSize]byte(tag[24:]),
	}, nil
}

// proofPrefix is a proof without its nonce. It names the offered stream, so a
// party that relays the offer on a stream of its own is found out.
func proofPrefix(marker [markerSize]byte, transport Transport, dialer, listener net.Addr) []byte {
	prefix := append(make([]byte, 0, proofSize), marker[:]...)
	prefix = append(prefix, byte(transport))
	return appendAddr(appendAddr(prefix, addrPortOf(dialer)), addrPortOf(listener))
}

func appendAddr(b []byte, addr netip.AddrPort) []byte {
	ip := addr.Addr().As16()
	return binary.BigEndian.AppendUint16(append(b, ip[:]...), addr.Port())
}

func send(w io.Writer, msg ...byte) error {
	_, err := w.Write(msg)
	return bare(err)
}

func expect(r io.Reader, msg ...byte) error {
	got := make([]byte, len(msg))
	if _, err := io.ReadFull(r, got); err != nil {
		return bare(err)
	}
	switch string(got) {
	case string(msg):
		return nil
	case string(msgIPsec):
		return errIPsec
	}
	return errors.New("unexpected message")
}
