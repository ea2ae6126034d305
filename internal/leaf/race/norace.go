//go:build !race

// Package race tells whether the race detector is built in.
package race

// Enabled reports whether the program was built with -race.
const Enabled = false
