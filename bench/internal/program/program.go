// Package program runs an outside server, such as Redis, for one trial.
package program

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
)

// ErrAbsent is matched when the program is not installed.
var ErrAbsent = errors.New("is not installed")

// Command is exec.Command for a program that must not outlive this process.
func Command(name string, args ...string) (*exec.Cmd, error) {
	cmd := exec.Command(name, args...)
	if errors.Is(cmd.Err, exec.ErrNotFound) {
		return nil, fmt.Errorf("%s %w", name, ErrAbsent)
	}
	cmd.SysProcAttr = diesWithParent()
	return cmd, nil
}

// A Program is running. What it prints waits in a pipe for [Program.Await], and
// it blocks once that is full.
type Program struct {
	cmd    *exec.Cmd
	output *bufio.Reader
}

// Start needs a later [Program.Stop].
func Start(name string, args ...string) (*Program, error) {
	cmd, err := Command(name, args...)
	if err != nil {
		return nil, err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	cmd.Stderr = cmd.Stdout
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &Program{cmd, bufio.NewReader(output)}, nil
}

// Await returns the next line of output that contains text.
func (p *Program) Await(text string) (string, error) {
	for last := ""; ; {
		line, err := p.output.ReadString('\n')
		switch {
		case strings.Contains(line, text):
			return line, nil
		case errors.Is(err, io.EOF):
			return "", fmt.Errorf("%s ended: %s", p.cmd.Args[0], strings.TrimSpace(last+line))
		case err != nil:
			return "", err
		}
		last = line
	}
}

// Stop kills the program and waits for it.
func (p *Program) Stop() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}
