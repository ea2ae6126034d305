package beacon

import (
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Only the mode can say that a socket is marked. Linux gives each new one 0777, but
// leaves it the times of the last that had its memory.
//
// The times are a fallback's. Their seconds, of which some systems have only 31 bits, hold
// the version and the note. Their nanoseconds hold the reason, as a number in base 36.
const (
	describedMode = unix.S_ISVTX | 0o776
	fallbackMode  = unix.S_ISVTX | 0o777

	billion = 1_000_000_000
)

// Put marks a socket. One that the kernel refuses stays unlisted.
func (m Mark) Put(socket int) {
	if m.Reason == "" {
		_ = unix.Fchmod(socket, describedMode)
		return
	}
	var word int64
	for _, letter := range []byte(m.Reason) {
		if word *= 36; letter != '_' {
			word += int64(letter-'a') + 10
		}
	}
	times := [2]unix.Timespec{unix.NsecToTimespec(version*billion + word/billion), unix.NsecToTimespec(int64(m.Note)*billion + word%billion)}
	// Package unix cannot pass the null path that makes this futimens.
	if _, _, errno := unix.RawSyscall6(unix.SYS_UTIMENSAT, uintptr(socket), 0, uintptr(unsafe.Pointer(&times)), 0, 0, 0); errno == 0 {
		_ = unix.Fchmod(socket, fallbackMode)
	}
}

// MarkOf reads a file's mark. That of another version is there, and empty.
func MarkOf(file *unix.Stat_t) (m Mark, marked bool) {
	itsVersion, high := file.Atim.Unix()
	note, low := file.Mtim.Unix()
	if file.Mode == unix.S_IFSOCK|fallbackMode && itsVersion == version {
		m = Mark{strings.ReplaceAll(strconv.FormatInt(high*billion+low, 36), "0", "_"), NoteID(note)}
	}
	return m, file.Mode == unix.S_IFSOCK|fallbackMode || file.Mode == unix.S_IFSOCK|describedMode
}
