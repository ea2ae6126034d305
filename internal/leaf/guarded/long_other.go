//go:build !amd64 || race || msan || asan

package guarded

// The race detector and the sanitizers see only the built-in copy.
func copyLong(dst, src []byte) int { return copy(dst, src) }
