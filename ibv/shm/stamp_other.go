//go:build linux && !amd64

package shm

func stampBeforeUnlock(s *slot, stamp uint64, _ *slot) { s.stamp.Store(stamp) }
