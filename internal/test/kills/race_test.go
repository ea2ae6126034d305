//go:build race && linux

package kills

const raceEnabled = true
