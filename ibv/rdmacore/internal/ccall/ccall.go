//go:build linux && (amd64 || arm64) && !nordma

// Package ccall calls C functions that never block, at a fraction of the usual cost.
//
// The plain way, through purego, tells the scheduler that the thread has left Go.
// A direct call does not. It only moves to the thread's system goroutine and its
// stack, as the runtime does for its own short calls into C:
//
//   - The goroutine stays running and has no safe point, so its stack neither moves
//     nor is scanned. A preemption, or a collection's pause, waits for the return.
//   - Signal handlers see the thread's system goroutine. A fault in C ends the
//     process, and a profile counts the time as external code.
//   - Go never suspends a thread within C, so a spin lock there is always released
//     without the scheduler's help.
//
// That rests on a few private fields of the runtime. So it is built only for the
// releases of Go whose source has been read for the above, and used only if those
// fields pass a check at run time. All else takes the plain way. So do the sanitizers,
// which learn from it what C has ordered, and the tag nodirectcall.
package ccall

import (
	"sync"

	"github.com/ebitengine/purego"
)

// Enabled says whether calls can be direct.
var Enabled = sync.OnceValue(possible)

// A Site is a C function that returns an int, with its arguments. What they point
// to lies outside the goroutine's stack, and the caller keeps it alive.
type Site struct {
	fn     uintptr
	Args   [3]uintptr
	direct bool
}

// Direct is for a function that neither sleeps nor calls back into Go.
func Direct(fn, a, b, c uintptr) Site { return Site{fn, [3]uintptr{a, b, c}, Enabled()} }

// Plain is for any function.
func Plain(fn, a, b, c uintptr) Site { return Site{fn, [3]uintptr{a, b, c}, false} }

// Call calls the function. It allocates nothing.
func (s *Site) Call() int32 { return enter(s) }

//nolint:unused // The assembly jumps here.
func enterPlainly(s *Site) int32 {
	result, _, _ := purego.SyscallN(s.fn, s.Args[:]...)
	return int32(result)
}
