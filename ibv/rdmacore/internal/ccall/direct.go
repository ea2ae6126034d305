//go:build linux && (amd64 || arm64) && !nordma && gc && !go1.28 && !race && !msan && !asan && !nodirectcall

package ccall

import (
	"runtime"
	"unsafe"
)

// A goroutine mirrors the start of the runtime's g.
type goroutine struct {
	stackLow, stackHigh uintptr
	_                   [4]uintptr
	thread              *thread
	// These say where it stopped. For a thread's system goroutine, the stack below sp is free.
	sp, pc uintptr //nolint:unused // The assembly sets it.
	self   *goroutine
	_      uintptr
	lr     uintptr //nolint:unused // The assembly sets it.
}

// A thread mirrors the start of the runtime's m.
type thread struct{ system *goroutine }

// possible looks from a new goroutine. The caller may be on a thread that C made,
// whose system goroutine has its sp but not its self.
func possible() bool {
	fit := make(chan bool)
	go func() { fit <- mirrorsFit() }()
	return <-fit
}

func mirrorsFit() bool {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	g := current()
	if g == nil || g.self != g || !g.owns(uintptr(unsafe.Pointer(&g))) || g.thread == nil {
		return false
	}
	system := g.thread.system
	return system != nil && system != g && system.self == system && system.thread == g.thread && system.owns(system.sp)
}

//go:nosplit
func (g *goroutine) owns(sp uintptr) bool { return g.stackLow < sp && sp <= g.stackHigh }

// current returns the goroutine that a signal handler would find, or nil if the
// place where it looks is unknown. It must precede the first direct call.
func current() *goroutine

// enter jumps to enterPlainly unless the site is direct. It leaves the caller's
// place in the goroutine, for the report of a crash.
func enter(s *Site) int32
