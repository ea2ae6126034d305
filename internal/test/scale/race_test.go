//go:build race && linux

package scale

const raceEnabled = true
