package settings

import (
	"os"
	"path/filepath"
	"strings"
)

// Folder reads a path, and makes it absolute. It does not look at the file system,
// so any text will do. An env file, unlike a shell, leaves a leading ~ as it is.
func Folder(s string) (string, error) {
	path := Trim(s)
	if home, err := os.UserHomeDir(); err == nil && (path == "~" || strings.HasPrefix(path, "~/")) {
		path = home + path[1:]
	}
	if absolute, err := filepath.Abs(path); err == nil && path != "" {
		return absolute, nil
	}
	return path, nil
}
