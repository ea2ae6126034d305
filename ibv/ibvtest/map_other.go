//go:build !unix

package ibvtest

import (
	"errors"
	"os"
)

// mapMemory returns zeroed pages. Without mmap they come from the Go heap,
// which a simulated device can use as well.
func mapMemory(size int) ([]byte, error) {
	mem := make([]byte, size+pageSize)
	return mem[-address(mem)%pageSize:][:size:size], nil
}

func mapReadOnly(*os.File, int) ([]byte, error) { return nil, errors.ErrUnsupported }

func unmapMemory([]byte) error { return nil }
