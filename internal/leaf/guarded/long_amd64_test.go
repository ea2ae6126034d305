//go:build !race && !msan && !asan

package guarded

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestStringMovesAreKeptToProcessorsThatSuitThem(t *testing.T) {
	const enhanced = 1 << 9
	for name, c := range map[string]struct {
		vendor                        string
		lastLeaf, signature, features uint32
		want                          bool
	}{
		"Skylake":            {"GenuineIntel", 22, 0x50654, enhanced, true},
		"Sandy Bridge":       {"GenuineIntel", 13, 0x206d7, 0, false},
		"no leaf to tell by": {"GenuineIntel", 6, 0x50654, enhanced, false},
		"Zen 3":              {"AuthenticAMD", 16, 0xa00f11, enhanced, false},
		"Zen 4":              {"AuthenticAMD", 16, 0xa10f11, enhanced, false},
		"Zen 5":              {"AuthenticAMD", 16, 0xb00f21, enhanced, true},
		"another maker":      {"CentaurHauls", 13, 0x107b5, enhanced, false},
	} {
		leaves := map[uint32][2]uint32{0: {c.lastLeaf, binary.LittleEndian.Uint32([]byte(c.vendor))}, 1: {c.signature}, 7: {0, c.features}}
		assert.Equal(t, c.want, suitsStringMoves(func(leaf uint32) (eax, ebx uint32) { return leaves[leaf][0], leaves[leaf][1] }), name)
	}
}
