// Package child runs a copy of this program, and talks to it in lines of JSON
// on its standard input and output. A child should exit when its input ends,
// so that it never outlives its parent.
package child

import (
	"io"
	"os"
	"os/exec"
	"time"
)

// Command returns a command that runs this program again, with more variables
// in its environment. It shares this process's standard error.
func Command(variables ...string) *exec.Cmd {
	self, err := os.Executable()
	cmd := exec.Command(self)
	cmd.Env, cmd.Stderr, cmd.Err = append(os.Environ(), variables...), os.Stderr, err
	return cmd
}

// A Process is a child, as its parent sees it.
type Process struct {
	*Channel
	Cmd   *exec.Cmd
	input io.Closer
}

// Start starts cmd with a channel to it.
func Start(cmd *exec.Cmd) (*Process, error) {
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &Process{NewChannel(output, input), cmd, input}, nil
}

// Parent returns a child's end of the channel. Call it once.
func Parent() *Channel { return NewChannel(os.Stdin, os.Stdout) }

// Kill does not wait.
func (p *Process) Kill() { _ = p.Cmd.Process.Kill() }

// Close ends the child's input and waits for it to exit. After 30 s it kills it.
func (p *Process) Close() error {
	const exitGrace = 30 * time.Second
	_ = p.input.Close()
	defer time.AfterFunc(exitGrace, p.Kill).Stop()
	return p.Cmd.Wait()
}
