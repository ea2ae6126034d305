//go:build linux && (amd64 || arm64) && !nordma && !(gc && !go1.28 && !race && !msan && !asan && !nodirectcall)

package ccall

// Enabled says whether calls can be direct.
func Enabled() bool { return false }

func enter(s *Site) int32 { return enterPlainly(s) }
