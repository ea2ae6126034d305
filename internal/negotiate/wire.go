package negotiate

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"

	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/negotiate/folder"
)

const (
	offerKind, offerSize   = 'O', 1 + addrSize + 4
	bareOfferKind          = 'B'
	ticketKind, ticketSize = 'J', 2 + idSize + 4 + ticketMACSize

	addrSize, idSize, keySize = 18, 8, 32
	macSize, ticketMACSize    = sha256.Size, 16

	// greetingMagic opens a greeting, and so sets it apart from a plain server's data.
	greetingMagic = "\x8drnet\xf1\x02\x9b"
	maxAddrs      = 8
	greetingSize  = len(greetingMagic) + 1 + idSize + keySize + 2 + 1 + 16*maxAddrs

	requestSize = 1 + idSize + macSize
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

// An offer is the tag of a stream that comes with a dial. Its source has a port
// only if it is late, which is after the TCP connection.
type offer struct {
	flow
	// bare says that its dialer forbids TCP.
	bare bool
}

func (o offer) late() bool { return o.source.Port() != 0 }

func (o offer) encode() []byte {
	kind := byte(offerKind)
	if o.bare {
		kind = bareOfferKind
	}
	return binary.BigEndian.AppendUint32(appendAddr([]byte{kind}, o.source), o.destination)
}

func decodeOffer(tag []byte) (offer, error) {
	switch {
	case len(tag) == 0 || tag[0] != offerKind && tag[0] != bareOfferKind:
		return offer{}, wire.RefusedNoOffer
	case len(tag) != offerSize:
		return offer{}, fmt.Errorf("offer of %d bytes: %w", len(tag), wire.RefusedHandshake)
	}
	ip := netip.AddrFrom16([16]byte(tag[1:])).Unmap()
	if ip.IsUnspecified() || ip.IsMulticast() {
		return offer{}, fmt.Errorf("offer without a source: %w", wire.RefusedHandshake)
	}
	f := flow{netip.AddrPortFrom(ip, binary.BigEndian.Uint16(tag[17:])), binary.BigEndian.Uint32(tag[19:])}
	return offer{f, tag[0] == bareOfferKind}, nil
}

// A secret is what only the two ends of a TCP connection have. Its id is public.
type secret struct {
	id  [idSize]byte
	key [keySize]byte
}

func newSecret() (s secret) {
	_, _ = rand.Read(s.id[:]) // never fails
	_, _ = rand.Read(s.key[:])
	return s
}

func (s *secret) mac(message []byte) []byte {
	h := hmac.New(sha256.New, s.key[:])
	h.Write(message)
	return h.Sum(nil)
}

// A terms byte is what an end asks of the connection.
type terms byte

const (
	// termBare says that its sender forbids TCP, so the path is to be the whole connection.
	termBare terms = 1 << iota
	// termIPsec says that its sender stays on TCP for good.
	termIPsec
	// termCheck, in a request, asks for the checked transfers.
	termCheck
	// termBusy, in a ticket, says that an idle connection should make room.
	termBusy
	// termFolder, in a greeting, says that the door is in the shared folder.
	termFolder
)

// A greeting is what a listener writes at the start of a marked TCP connection.
type greeting struct {
	terms terms
	secret
	// door is the port for later paths, or zero. addrs are the listener's on the fabric.
	door  uint16
	addrs []netip.Addr
	// folderDoor takes the place of addrs under termFolder.
	folderDoor folder.Door
}

func (g *greeting) encode() []byte {
	b := append(append(make([]byte, 0, greetingSize), greetingMagic...), byte(g.terms))
	b = append(append(b, g.id[:]...), g.key[:]...)
	b = append(binary.BigEndian.AppendUint16(b, g.door), byte(len(g.addrs)))
	if g.terms&termFolder != 0 {
		b = g.folderDoor.Append(b)
	}
	for _, addr := range g.addrs {
		ip := addr.As16()
		b = append(b, ip[:]...)
	}
	return b[:greetingSize]
}

func decodeGreeting(b []byte) (g greeting, err error) {
	if len(b) != greetingSize || string(b[:len(greetingMagic)]) != greetingMagic {
		return g, errors.New("the TCP peer sent no greeting")
	}
	b = b[len(greetingMagic):]
	g.terms, g.id, g.key = terms(b[0]), [idSize]byte(b[1:]), [keySize]byte(b[1+idSize:])
	b = b[1+idSize+keySize:]
	if g.door = binary.BigEndian.Uint16(b); b[2] > maxAddrs {
		return g, fmt.Errorf("the greeting has %d addresses, over the limit of %d", b[2], maxAddrs)
	}
	if g.terms&termFolder != 0 {
		g.folderDoor = folder.DecodeDoor([folder.DoorSize]byte(b[3:]))
		return g, nil
	}
	for i := range int(b[2]) {
		if addr := netip.AddrFrom16([16]byte(b[3+16*i:])).Unmap(); addr.IsGlobalUnicast() {
			g.addrs = append(g.addrs, addr)
		}
	}
	return g, nil
}

// A ticket is the tag of a later path. It lets the door refuse a stranger before
// anything is spent on it.
type ticket struct {
	terms terms
	id    [idSize]byte
	// serial counts the connection's tickets from 1.
	serial uint32
}

func (t ticket) encode(s *secret) []byte {
	tag := binary.BigEndian.AppendUint32(append([]byte{ticketKind, byte(t.terms)}, t.id[:]...), t.serial)
	return append(tag, s.mac(tag)[:ticketMACSize]...)
}

// decodeTicket leaves the MAC to be checked by encoding the ticket again.
func decodeTicket(tag []byte) (ticket, error) {
	if len(tag) != ticketSize || tag[0] != ticketKind {
		return ticket{}, wire.RefusedJoin
	}
	return ticket{terms(tag[1]), [idSize]byte(tag[2:]), binary.BigEndian.Uint32(tag[2+idSize:])}, nil
}

// A binding is what a proof holds for: one stream, once. So a party that relays or
// repeats it on a stream of its own is found out.
type binding struct {
	transport        Transport
	dialer, listener netip.AddrPort
	// serial is the ticket's, or zero on an offer.
	serial uint32
	terms  terms
}

// The two ends' proofs differ in their first byte, and both from a ticket's MAC.
const dialerRole, listenerRole = 'D', 'L'

func (s *secret) prove(role byte, b binding) []byte {
	message := binary.BigEndian.AppendUint32([]byte{role, byte(b.transport), byte(b.terms)}, b.serial)
	return s.mac(appendAddr(appendAddr(message, b.dialer), b.listener))
}

// request is the first that a dialer writes on a stream.
func (s *secret) request(b binding) []byte {
	return append(append([]byte{byte(b.terms)}, s.id[:]...), s.prove(dialerRole, b)...)
}

func appendAddr(b []byte, addr netip.AddrPort) []byte {
	ip := addr.Addr().As16()
	return binary.BigEndian.AppendUint16(append(b, ip[:]...), addr.Port())
}
