//go:build !linux

package yield

// core does nothing on this system.
func core() {}
