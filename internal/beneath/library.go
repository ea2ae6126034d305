package beneath

import (
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// A program that imports rnet has a second copy of it, above package net. That one
// negotiates for itself, by its own options, so its sockets are left to it. Released
// copies cannot say that a socket is theirs, but the stack shows it.

const libraryModule = "github.com/rsock-go/rnet"

// libraryPackages are those that have made sockets, in any version.
var libraryPackages = []string{libraryModule, libraryModule + "/internal/negotiate", libraryModule + "/internal/transport"}

// mayHaveLibrary spares most programs the look at the stack. A test lists no modules.
var mayHaveLibrary = sync.OnceValue(func() bool {
	info, ok := debug.ReadBuildInfo()
	return !ok || strings.HasSuffix(info.Path, ".test") || info.Main.Path == libraryModule || info.Main.Path == "" && len(info.Deps) == 0 ||
		slices.ContainsFunc(info.Deps, func(m *debug.Module) bool { return m.Path == libraryModule })
})

// calledByLibrary reports whether it was the library that called package net.
func calledByLibrary() bool {
	if !mayHaveLibrary() {
		return false
	}
	var callers [24]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])])
	for inNet, more := false, true; more; {
		var frame runtime.Frame
		if frame, more = frames.Next(); strings.HasPrefix(frame.Function, "net.") {
			inNet = true
		} else if inNet {
			return slices.ContainsFunc(libraryPackages, func(pkg string) bool {
				rest, ok := strings.CutPrefix(frame.Function, pkg)
				return ok && strings.HasPrefix(rest, ".")
			})
		}
	}
	return false
}
