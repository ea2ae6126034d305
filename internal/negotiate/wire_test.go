package negotiate

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var sampleOffer = offer{
	flow:   flowOf(netip.MustParseAddrPort("192.0.2.2:40000"), netip.MustParseAddrPort("192.0.2.1:80")),
	marker: [markerSize]byte{1, 2, 3, 4, 5, 6, 7, 8},
}

func TestOfferLayout(t *testing.T) {
	assert.Equal(t, []byte{
		'A', 1,
		0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 2, 0x9c, 0x40,
		0x2, 0x2e, 0x6e, 0x67,
		1, 2, 3, 4, 5, 6, 7, 8,
	}, sampleOffer.encode())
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
		"empty": nil, "short": good[:tagSize-1], "long": append(slices.Clone(good), 0),
		"magic": with(0, 'B'), "version": with(1, 2),
		"no port": with(18, 0, 0), "wildcard": with(14, 0, 0, 0, 0), "multicast": with(14, 224),
	} {
		_, err := decodeOffer(tag)
		assert.Error(t, err, name)
	}
}

func FuzzDecodeOffer(f *testing.F) {
	f.Add(sampleOffer.encode())
	f.Add(offer{flow: flow{source: netip.MustParseAddrPort("[2001:db8::1]:1")}}.encode())
	f.Add([]byte{tagMagic})
	f.Fuzz(func(t *testing.T, tag []byte) {
		if a, err := decodeOffer(tag); err == nil {
			require.Equal(t, tag, a.encode())
			require.Equal(t, canonical(a.flow.source), a.flow.source)
		}
	})
}
