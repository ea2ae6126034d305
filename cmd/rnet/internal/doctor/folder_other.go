//go:build !linux

package doctor

import (
	"errors"
	"io/fs"
)

var errNeedsLinux = errors.New("shm needs Linux")

func folderAccess(string) (dial, listen error) { return errNeedsLinux, errNeedsLinux }

func ownership(info fs.FileInfo) string { return info.Mode().String() }
