//go:build !linux

package yield

// Core does nothing on this system.
func Core() {}
