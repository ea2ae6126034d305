//go:build !race && !msan && !asan

package guarded

import "unsafe"

// Some of AMD's processors move strings slowly to a place just past the source's, modulo a page.
const page, aliasing = 4096, 256

var movesStrings = suitsStringMoves(cpuid)

// copyLong is the built-in copy, by REP MOVSB where that is fast. Unlike the loop
// that Go uses on most processors, it does not read the lines that it overwrites.
func copyLong(dst, src []byte) int {
	n, to, from := min(len(dst), len(src)), unsafe.SliceData(dst), unsafe.SliceData(src)
	distance := uintptr(unsafe.Pointer(to)) - uintptr(unsafe.Pointer(from))
	if ahead := distance % page; !movesStrings || distance < uintptr(n) || ahead > 0 && ahead < aliasing {
		return copy(dst, src)
	}
	moveString(to, from, n)
	return n
}

// suitsStringMoves wants "enhanced REP MOVSB", on Intel or on AMD from Zen 5. Zen 3
// and 4 report it too, but glibc finds it slower there than a vector loop.
func suitsStringMoves(ask func(leaf uint32) (eax, ebx uint32)) bool {
	const intel, amd = 0x756e6547, 0x68747541 // "Genu" and "Auth"
	const featureLeaf, enhanced, zen5 = 7, 1 << 9, 0x1a
	lastLeaf, vendor := ask(0)
	if lastLeaf < featureLeaf {
		return false
	}
	signature, _ := ask(1)
	_, features := ask(featureLeaf)
	family := signature>>8&0xf + signature>>20&0xff
	return features&enhanced != 0 && (vendor == intel || vendor == amd && family >= zen5)
}

func cpuid(leaf uint32) (eax, ebx uint32)

//go:noescape
func moveString(to, from *byte, n int)
