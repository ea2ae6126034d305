package negotiate

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/negotiate/folder"
)

var (
	sampleOffer  = offer{flow: flowOf(netip.MustParseAddrPort("192.0.2.2:40000"), netip.MustParseAddrPort("192.0.2.1:80"))}
	sampleSecret = secret{[idSize]byte{1, 2, 3, 4, 5, 6, 7, 8}, [keySize]byte(bytes.Repeat([]byte{0xaa}, keySize))}
	sampleTicket = ticket{termBusy, sampleSecret.id, 0x0102}

	sampleDoor     = folder.DecodeDoor([folder.DoorSize]byte([]byte(sampleDoorBytes)))
	sampleGreeting = greeting{termBare, sampleSecret, 0x1234, []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}, folder.Door{}}
	sampleBinding  = binding{RDMA, netip.MustParseAddrPort("192.0.2.2:40000"), netip.MustParseAddrPort("192.0.2.1:80"), 0x0102, termCheck}
)

const sampleDoorBytes = "a sixteen-B name" + "..device" + "...inode"

func TestLayouts(t *testing.T) {
	const id, dialer, listener = "0102030405060708", "00000000000000000000ffffc0000202", "00000000000000000000ffffc0000201"
	for name, c := range map[string]struct {
		got  []byte
		want string
	}{
		"offer":      {sampleOffer.encode(), "4f" + dialer + "9c40" + "022e6e67"},
		"bare offer": {offer{sampleOffer.flow, true}.encode(), "42" + dialer + "9c40" + "022e6e67"},
		"greeting": {sampleGreeting.encode(), "8d726e6574f1029b" + "01" + id + strings.Repeat("aa", 32) + "1234" + "02" +
			listener + "20010db8000000000000000000000001" + strings.Repeat("00", 6*16)},
		"greeting with a door in the folder": {(&greeting{termFolder, sampleSecret, 1, nil, sampleDoor}).encode(), "8d726e6574f1029b" + "10" + id + strings.Repeat("aa", 32) + "0001" + "00" +
			hex.EncodeToString([]byte(sampleDoorBytes)) + strings.Repeat("00", 6*16)},
		"door's address": {sampleDoor.Addr().AsSlice(), "fd4cec8205e7e49acdeb01d2c1436669"},
		"ticket":         {sampleTicket.encode(&sampleSecret), "4a" + "08" + id + "00000102" + "4eb3626dd895fc53a2a9ea27dafd074c"},
		"request":        {sampleSecret.request(sampleBinding), "04" + id + "7e7fcd38c8fef388752dd14abc11bcee7344cf0755295ab782fac12602bf4a0e"},
		"proof":          {sampleSecret.prove(listenerRole, sampleBinding), "6aa498c240bfcc514acfc1745880775fc60ab8f0dbfb3675f282dffe2ee5880e"},
	} {
		assert.Equal(t, c.want, hex.EncodeToString(c.got), name)
	}
}

func TestFlowIgnoresSpelling(t *testing.T) {
	parse := netip.MustParseAddrPort
	assert.Equal(t,
		flowOf(parse("192.0.2.2:1"), parse("192.0.2.1:2")),
		flowOf(parse("[::ffff:192.0.2.2]:1"), parse("[::ffff:192.0.2.1]:2")))
	assert.Equal(t,
		flowOf(parse("[fe80::2%ib0]:1"), parse("[fe80::1%ib0]:2")),
		flowOf(parse("[fe80::2%ib1]:1"), parse("[fe80::1%ib1]:2")))
	assert.NotEqual(t,
		flowOf(parse("192.0.2.2:1"), parse("192.0.2.1:2")),
		flowOf(parse("192.0.2.2:1"), parse("192.0.2.3:2")))
}

func TestMalformedOffers(t *testing.T) {
	good := sampleOffer.encode()
	with := func(at int, b ...byte) []byte {
		tag := slices.Clone(good)
		copy(tag[at:], b)
		return tag
	}
	for name, tag := range map[string][]byte{
		"empty": nil, "short": good[:offerSize-1], "long": append(slices.Clone(good), 0),
		"kind": with(0, 'A'), "wildcard": with(13, 0, 0, 0, 0), "multicast": with(13, 224),
	} {
		_, err := decodeOffer(tag)
		assert.Error(t, err, name)
	}
}

func TestMarks(t *testing.T) {
	for ttl := -1; ttl <= 256; ttl++ {
		var want mark
		switch {
		case ttl >= 131 && ttl <= 149:
			want = mark{RDMA, late}
		case ttl >= 151 && ttl <= 159:
			want = mark{SHM, knocked}
		case ttl >= 161 && ttl <= 179:
			want = mark{RDMA, ordinary}
		default:
			want = map[int]mark{
				183: {SHM, ordinary}, 187: {SHM, late}, 189: {SHM, invited}, 190: {SHM, invitedBare}, 193: {RDMA, invited}, 194: {RDMA, invitedBare},
			}[ttl]
		}
		assert.Equal(t, want, markOf(ttl), ttl)
	}
}

func FuzzDecodeOffer(f *testing.F) {
	f.Add(sampleOffer.encode())
	f.Add(offer{flow{source: netip.MustParseAddrPort("[2001:db8::1]:0")}, true}.encode())
	f.Add([]byte{offerKind})
	f.Fuzz(func(t *testing.T, tag []byte) {
		if o, err := decodeOffer(tag); err == nil {
			require.Equal(t, tag, o.encode())
			require.Equal(t, canonical(o.source), o.source)
		}
	})
}

func FuzzDecodeGreeting(f *testing.F) {
	f.Add(sampleGreeting.encode())
	f.Add([]byte(greetingMagic))
	f.Add(append([]byte(greetingMagic), bytes.Repeat([]byte{0xff}, greetingSize-len(greetingMagic))...))
	f.Add((&greeting{addrs: []netip.Addr{netip.IPv6Loopback(), netip.MustParseAddr("224.0.0.1")}}).encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		g, err := decodeGreeting(b)
		if err != nil {
			return
		}
		require.LessOrEqual(t, len(g.addrs), maxAddrs)
		for _, addr := range g.addrs {
			require.True(t, addr.IsGlobalUnicast(), addr)
		}
		const fixed = greetingSize - 1 - 16*maxAddrs
		require.Equal(t, b[:fixed], g.encode()[:fixed])
		again, err := decodeGreeting(g.encode())
		require.NoError(t, err)
		require.Equal(t, g, again)
	})
}

func FuzzDecodeTicket(f *testing.F) {
	f.Add(sampleTicket.encode(&sampleSecret))
	f.Add([]byte{ticketKind})
	f.Fuzz(func(t *testing.T, tag []byte) {
		if got, err := decodeTicket(tag); err == nil {
			require.Len(t, tag, ticketSize)
			require.Equal(t, tag[:ticketSize-ticketMACSize], got.encode(&sampleSecret)[:ticketSize-ticketMACSize])
		}
	})
}

func FuzzDecodeRequest(f *testing.F) {
	genuine := sampleSecret.request(sampleBinding)
	f.Add(genuine)
	f.Add(append([]byte{byte(termBare)}, genuine[1:]...))
	f.Add(genuine[:requestSize-1])
	f.Fuzz(func(t *testing.T, b []byte) {
		r, err := decodeRequest(bytes.NewReader(b), sampleBinding)
		require.Equal(t, len(b) < requestSize, err != nil)
		require.Equal(t, bytes.HasPrefix(b, genuine), err == nil && r.proves(&sampleSecret))
	})
}

func FuzzMarkOf(f *testing.F) {
	f.Add(179, uint8(3))
	f.Add(183, uint8(4))
	f.Fuzz(func(t *testing.T, ttl int, hops uint8) {
		if m := markOf(ttl); m != (mark{}) {
			require.GreaterOrEqual(t, markTTLs[m], ttl)
			require.LessOrEqual(t, markTTLs[m]-maxMarkHops, ttl)
		}
		for _, plain := range []int{64, 128, 255} {
			require.Zero(t, markOf(plain-int(hops%64)))
		}
	})
}
