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
// directory. The caller removes the directory that it lies in.
func buildCommand() (path string, err error) {
	dir, err := os.MkdirTemp("", "rnet-bench-")
	if err != nil {
		return "", err
	}
	path = filepath.Join(dir, "rnet")
	if output, err := exec.Command("go", "build", "-o", path, commandPackage).CombinedOutput(); err != nil {
		_ = os.RemoveAll(dir)
		return "", fmt.Errorf("needs -rnet, since the command cannot be built here: %w: %s", err, strings.TrimSpace(string(output)))
	}
	return path, nil
}
