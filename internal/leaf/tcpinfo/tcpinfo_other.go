//go:build !linux

package tcpinfo

// Read reports false: only Linux is asked.
func Read(int) (Traffic, bool) { return Traffic{}, false }
