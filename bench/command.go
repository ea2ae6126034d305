package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const commandPackage = "github.com/rsock-go/rnet/cmd/rnet"

// buildCommand builds the rnet command from the source around the working
// directory. The file has no name, so nothing is left however this process ends.
func buildCommand() (*os.File, error) {
	dir, err := os.MkdirTemp("", "rnet-bench-")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	path := filepath.Join(dir, "rnet")
	if output, err := exec.Command("go", "build", "-o", path, commandPackage).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("needs -rnet, since the command cannot be built here: %w %s", err, strings.TrimSpace(string(output)))
	}
	return os.Open(path)
}

// pathOf is how other processes reach a file while it is open here.
func pathOf(file *os.File) string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd()) }
