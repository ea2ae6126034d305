package doctor

import (
	"fmt"
	"io/fs"
	"syscall"

	"golang.org/x/sys/unix"
)

// folderAccess returns what keeps this process from dialing through a folder, and from listening.
func folderAccess(path string) (dial, listen error) {
	may := func(mode uint32) error { return unix.Faccessat(unix.AT_FDCWD, path, mode, unix.AT_EACCESS) }
	return may(unix.R_OK | unix.X_OK), may(unix.W_OK)
}

func ownership(info fs.FileInfo) string {
	stat := info.Sys().(*syscall.Stat_t)
	return fmt.Sprintf("mode %o, owner %d, group %d", stat.Mode&^unix.S_IFMT, stat.Uid, stat.Gid)
}
