//go:build !race

package guarded

import "unsafe"

// Some of AMD's processors move strings slowly to a place just past the source's, modulo a page.
const page, aliasing = 4096, 256

var movesStrings = hasERMS()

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

// hasERMS reports whether the processor has "enhanced REP MOVSB".
func hasERMS() bool

//go:noescape
func moveString(to, from *byte, n int)
