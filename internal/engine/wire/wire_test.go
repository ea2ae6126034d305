package wire_test

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/internal/engine/wire"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

// The golden bytes are laid out as docs/protocol.md gives them. They name version 1,
// which only the caller tells from the present one.
const goldenHello = "524e4554 01 01 4000 00800000 00000400"

var (
	version1 = wire.Versions{Min: 1, Max: 1}
	hello    = wire.Hello{Versions: version1, Credits: 64, Segment: 32 << 10, Window: 256 << 10}

	goldenRefusals = map[string]wire.Refusal{
		"524e4554 01 01 01": wire.RefusedHandshake,
		"524e4554 01 01 02": wire.RefusedVersion,
		"524e4554 01 01 03": wire.RefusedBacklog,
		"524e4554 01 01 04": wire.RefusedResources,
		"524e4554 01 01 05": wire.RefusedFilter,
		"524e4554 01 01 06": wire.RefusedNoOffer,
		"524e4554 01 01 07": wire.RefusedOffer,
		"524e4554 01 01 08": wire.RefusedJoin,
		"524e4554 01 01 09": wire.RefusedOfferSource,
		"524e4554 01 01 0a": wire.RefusedMarks,
	}
	badHellos = map[string]string{
		"":                                               "wrong magic",
		"524e4554 01":                                    "wrong magic",
		"54454e52 01 01 4000 00800000 00000400":          "wrong magic",
		"524e4554 02 05":                                 "this end speaks 1 to 1, the peer 2 to 5",
		"524e4554 01 01 4000 00800000 000004":            "15 bytes is too short",
		"524e4554 01 01 0300 00800000 00000400":          "3 credits",
		"524e4554 01 01 4000 ff000000 00000400":          "segment size 255",
		"524e4554 01 01 4000 01001000 00000400":          "segment size 1048577",
		"524e4554 01 01 4000 00800000 00000000":          "window 0",
		"524e4554 01 01 4000 00800000 01000040":          "window 1073741825",
		goldenHello + "02 01 01":                         "share [1]",
		goldenHello + "02 01 80":                         "share [128]",
		goldenHello + "02 00":                            "share []",
		goldenHello + "09":                               "option 9 is cut short",
		goldenHello + "01 03 6162":                       "option 1 is cut short",
		goldenHello + "01 21" + strings.Repeat("61", 33): "tag of 33 bytes",
	}
)

func TestGoldenHello(t *testing.T) {
	tagged := hello
	tagged.Tag, tagged.Share, tagged.Loose = []byte("abc"), 4, true
	for golden, want := range map[string]wire.Hello{goldenHello: hello, goldenHello + "01 03 616263 02 01 04 03 00": tagged} {
		assert.Equal(t, unhex(golden), want.Marshal())
		for _, padding := range []int{0, 1, 180} {
			got, err := wire.ParseHello(append(unhex(golden), make([]byte, padding)...), version1)
			require.NoError(t, err)
			assert.Equal(t, want, got)
		}
	}
}

func TestGoldenRefusals(t *testing.T) {
	for golden, refusal := range goldenRefusals {
		assert.Equal(t, unhex(golden), refusal.Marshal(version1))
		assert.NotContains(t, refusal.Error(), "gave reason")
		if refusal != wire.RefusedVersion {
			assert.Equal(t, refusal, wire.ParseRefusal(unhex(golden+"0000"), version1))
		}
	}
	require.ErrorContains(t, wire.ParseRefusal(unhex("524e4554 03 04 02"), version1), "this end speaks 1 to 1, the peer 3 to 4")
	require.ErrorContains(t, wire.ParseRefusal(unhex("524e4554 01 01 63"), version1), "reason 99")
	for _, foreign := range []string{"", "0000000000000000", "524e4554 01 01"} {
		assert.NoError(t, wire.ParseRefusal(unhex(foreign), version1))
	}
}

func TestNegotiationPicksTheHighestCommonVersion(t *testing.T) {
	var ranges []wire.Versions
	for i := range uint8(25) {
		ranges = append(ranges, wire.Versions{Min: i / 5, Max: i % 5})
	}
	for _, ours := range ranges {
		for _, peers := range ranges {
			want := -1
			for v := range uint8(5) {
				if ours.Min <= v && v <= ours.Max && peers.Min <= v && v <= peers.Max {
					want = int(v)
				}
			}
			if got, err := ours.Negotiate(peers); want < 0 {
				require.Equal(t, &wire.VersionError{Ours: ours, Peers: peers}, err)
			} else {
				require.NoError(t, err)
				require.EqualValues(t, want, got)
			}
		}
	}
	got, err := wire.ParseHello(unhex("524e4554 01 09 4000 00800000 00000400"), version1)
	require.NoError(t, err)
	assert.Equal(t, hello, got)
}

func TestOptions(t *testing.T) {
	for options, tag := range map[string]string{
		"07 02 0101":                   "",
		"07 00 01 01 61 ff 03 010162":  "a",
		"01 01 61 01 01 62 01 00":      "b",
		"00 01 01 61":                  "",
		"01 02 0000 00 ff ff ff ff ff": "\x00\x00",
	} {
		got, err := wire.ParseHello(unhex(goldenHello+options), version1)
		require.NoError(t, err, options)
		assert.Equal(t, tag, string(got.Tag), options)
	}
}

func TestBadInputSaysWhy(t *testing.T) {
	for input, why := range badHellos {
		_, err := wire.ParseHello(unhex(input), version1)
		require.ErrorContains(t, err, why)
	}
}

func seed[V any](f *testing.F, inputs map[string]V) {
	for input := range inputs {
		f.Add(unhex(input))
	}
}

func FuzzHello(f *testing.F) {
	seed(f, badHellos)
	f.Add(unhex(goldenHello + "07 01 00 01 20" + strings.Repeat("61", wire.MaxTag)))
	f.Fuzz(func(t *testing.T, input []byte) {
		input = bytes.Clone(input)
		h, err := wire.ParseHello(input, version1)
		if err != nil {
			return
		}
		encoded := h.Marshal()
		require.LessOrEqual(t, len(encoded), ibv.MaxPrivateData)
		require.Equal(t, input[6:16], encoded[6:16])
		require.Equal(t, version1, h.Versions)
		clear(input) // the provider may use its memory again
		again, err := wire.ParseHello(encoded, version1)
		require.NoError(t, err)
		require.Equal(t, h, again)
	})
}

func FuzzRefusal(f *testing.F) {
	seed(f, goldenRefusals)
	f.Fuzz(func(t *testing.T, input []byte) {
		err := wire.ParseRefusal(input, version1)
		require.Equal(t, len(input) > 6 && bytes.HasPrefix(input, []byte("RNET")), err != nil)
		if err != nil {
			require.Regexp(t, `^[ -~]{1,100}$`, err.Error(), "none of the peer's bytes reach the text")
		}
	})
}
