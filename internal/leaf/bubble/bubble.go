// Package bubble tells whether a goroutine runs under testing/synctest. The
// channels and timers of a bubble are fatal to touch from outside it, and its
// clock stands still while any of its goroutines waits on a descriptor.
package bubble

import (
	"runtime"
	"time"
)

// Inside reports whether the caller is in a bubble, whose clock alone has no
// monotonic reading.
func Inside() bool {
	now := time.Now()
	return now == now.Round(0) //nolint:staticcheck // Equal ignores the reading
}

// CloseWhenDropped has the collector call closer, which may block, once handle
// is unreachable. In a bubble it does nothing, since a cleanup runs outside.
func CloseWhenDropped[H any](handle *H, closer func() error) runtime.Cleanup {
	if Inside() {
		return runtime.Cleanup{}
	}
	return runtime.AddCleanup(handle, func(closer func() error) { go func() { _ = closer() }() }, closer)
}
