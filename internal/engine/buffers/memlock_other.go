//go:build !linux

package buffers

func memlockLimit() uint64 { return MaxMemory }
