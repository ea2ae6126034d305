//go:build linux && (amd64 || arm64) && !nordma && !(gc && !go1.28 && !race && !msan && !asan && !nodirectcall)

package ccall

func possible() bool { return false }

func enter(s *Site) int32 { return enterPlainly(s) }
