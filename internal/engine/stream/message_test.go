package stream

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/wire"
)

func unhex(t testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	require.NoError(t, err)
	return b
}

// The golden bytes are as docs/protocol.md gives them. A change needs a new version.
var (
	goldenHeaders = map[string]wire.Header{
		"01 00 0000 00000000 0000040000000000":        {Type: msgOpen, Limit: 256 << 10},
		"02 00 0201 03000000 0807060504030201 616263": {Type: msgData, Credits: 0x102, Length: 3, Limit: 0x0102030405060708},
		"03 00 2000 00000000 0000060000000000":        {Type: msgUpdate, Credits: 32, Limit: 384 << 10},
		"04 00 ffff 00000000 ffffffffffffffff":        {Type: msgFin, Credits: 1<<16 - 1, Limit: 1<<64 - 1},
		"02 00 0000 03000010 0000000000000000 616263": {Type: msgData, Length: 3, Share: 16},
		"03 00 0000 00004004 0000000000000000":        {Type: msgUpdate, Share: 4, Grip: wire.Loose},
		"03 00 0000 00008004 0000000000000000":        {Type: msgUpdate, Share: 4, Grip: wire.Firm},

		"05 00 0000 08000000 0000000000000000 0100000000000000":    {Type: msgSeek, Length: 8},
		"06 00 0000 09000000 0000000000000000 0100000000000000 f0": {Type: msgCut, Length: 9},
	}
	badMessages = map[string]string{
		"03 00 0000 00000000 00000000000000":      "15 bytes is shorter than a header",
		"00 00 0000 00000000 0000000000000000":    "unknown message type 0",
		"02 00 0000 02000000 0000000000000000 61": "length 2 for a payload of 1",
		"02 00 0000 ffffffff 0000000000000000 61": "length 4194303",
		"03 00 0000 00000001 0000000000000000":    "share of 1",
		"02 00 0000 00000000 0000000000000000":    "bad length 0 for message type 2",
		"04 00 0000 01000000 0000000000000000 61": "bad length 1 for message type 4",
		"05 00 0000 01000000 0000000000000000 61": "bad length 1 for message type 5",
		"06 00 0000 00000000 0000000000000000":    "bad length 0 for message type 6",

		fmt.Sprintf("%02x 00 0000 00000000 0000000000000000", msgUnknown): fmt.Sprint("unknown message type ", msgUnknown),
	}
)

func TestGoldenHeaders(t *testing.T) {
	for golden, want := range goldenHeaders {
		message, put := unhex(t, golden), bytes.Repeat([]byte{0xaa}, wire.HeaderSize)
		wire.PutHeader(put, want.Type, want.Flags, want.Credits, want.Length, want.Share, want.Grip, want.Limit)
		assert.Equal(t, message[:wire.HeaderSize], put)
		for _, want.Flags = range []wire.Flags{0, flagBlocked | flagClosed, 0xff, flagMore} {
			wire.PutHeader(message, want.Type, want.Flags, want.Credits, want.Length, want.Share, want.Grip, want.Limit)
			assert.Equal(t, byte(want.Flags), message[1])
			assert.Equal(t, want.Flags == flagMore, message[7] >= 0x80)
			var got wire.Header
			err := parseMessage(&got, message)
			require.NoError(t, err)
			assert.Equal(t, want, got)
		}
	}
}

func TestGoldenFlagsAndVersion(t *testing.T) {
	assert.Equal(t, wire.Versions{Min: 2, Max: 2}, Versions)
	assert.Equal(t, []wire.Flags{1, 2, 4, 8, 16, 32, 64, 128, 256},
		[]wire.Flags{flagBlocked, flagRetract, flagRetracted, flagClosed, flagAsk, flagInvite, flagYielded, flagSole, flagMore})
}

func TestBadMessageSaysWhy(t *testing.T) {
	for input, why := range badMessages {
		require.ErrorContains(t, parseMessage(new(wire.Header), unhex(t, input)), why)
	}
}

func FuzzHeader(f *testing.F) {
	for _, input := range slices.AppendSeq(slices.Collect(maps.Keys(goldenHeaders)), maps.Keys(badMessages)) {
		f.Add(unhex(f, input))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		var h wire.Header
		err := parseMessage(&h, message)
		if err != nil {
			return
		}
		require.Len(t, message, wire.HeaderSize+int(h.Length))
		if h.Type == msgData {
			require.Positive(t, h.Length)
		} else {
			want, known := map[wire.Type]uint32{msgOpen: 0, msgUpdate: 0, msgFin: 0, msgSeek: 8, msgCut: 9}[h.Type]
			require.True(t, known)
			require.Equal(t, want, h.Length)
		}
		again := make([]byte, wire.HeaderSize)
		wire.PutHeader(again, h.Type, h.Flags, h.Credits, h.Length, h.Share, h.Grip, h.Limit)
		require.Equal(t, message[:wire.HeaderSize], again)
	})
}
