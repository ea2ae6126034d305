//go:build unix

package ibvtest

import (
	"os"
	"syscall"
)

// mapMemory returns zeroed pages that cost nothing until they are touched.
func mapMemory(size int) ([]byte, error) {
	return syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
}

// mapReadOnly maps privately, since older kernels pin no read-only shared mapping.
func mapReadOnly(file *os.File, size int) ([]byte, error) {
	return syscall.Mmap(int(file.Fd()), 0, size, syscall.PROT_READ, syscall.MAP_PRIVATE)
}

func unmapMemory(mem []byte) error { return syscall.Munmap(mem) }
