//go:build unix

package main

import (
	"os"
	"os/exec"
	"syscall"
)

// become replaces this process, so that signals and the exit code are the command's own.
func become(cmd *exec.Cmd) error {
	return &os.PathError{Op: "exec", Path: cmd.Path, Err: syscall.Exec(cmd.Path, cmd.Args, cmd.Environ())}
}
