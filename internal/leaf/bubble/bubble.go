// Package bubble tells whether a goroutine runs under testing/synctest. The
// channels and timers of a bubble are fatal to touch from outside it, and its
// clock stands still while any of its goroutines waits on a descriptor.
package bubble

import "time"

// Inside reports whether the caller is in a bubble, whose clock alone has no
// monotonic reading.
func Inside() bool {
	now := time.Now()
	return now == now.Round(0) //nolint:staticcheck // Equal ignores the reading
}
