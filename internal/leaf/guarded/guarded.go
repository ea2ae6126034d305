// Package guarded copies to and from a caller's memory, which may be a mapping
// that faults. The kernel answers such a buffer with EFAULT, and so must we.
package guarded

import "runtime/debug"

// long is the size from which the way of copying matters more than its set-up.
const long = 16 << 10

// Copy is the built-in copy. If either slice faults it reports false, and some
// of dst may have been written.
func Copy(dst, src []byte) (n int, ok bool) {
	was := debug.SetPanicOnFault(true)
	defer func() {
		debug.SetPanicOnFault(was)
		if !ok {
			_ = recover() // nothing but a fault can stop a copy
		}
	}()
	if min(len(dst), len(src)) >= long {
		return copyLong(dst, src), true
	}
	return copy(dst, src), true
}
