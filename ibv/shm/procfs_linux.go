package shm

import (
	"errors"
	"os"
	"strconv"
	"strings"
)

// readProc returns a small file of /proc, or "" where it is hidden. Its only
// error is a want of descriptors, which must not pass for a hidden file.
func readProc(path string) (string, error) {
	text, err := os.ReadFile("/proc/" + path)
	if outOfDescriptors(err) {
		return "", systemError("open", errors.Unwrap(err))
	}
	return strings.TrimSpace(string(text)), nil
}

// numbers returns the decimal numbers in text, whatever parts them.
func numbers(text string) []uint64 {
	var all []uint64
	for digits := range strings.FieldsFuncSeq(text, func(r rune) bool { return r < '0' || r > '9' }) {
		n, _ := strconv.ParseUint(digits, 10, 64)
		all = append(all, n)
	}
	return all
}
