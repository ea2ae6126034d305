package gotool

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

// A goEnv is what go env says, once the tool has chosen its toolchain.
type goEnv struct {
	GOROOT, GOVERSION, GOTOOLCHAIN string
	GOOS, GOARCH, GOFLAGS          string
	GOCACHE, GOMODCACHE            string
	CgoEnabled                     string `json:"CGO_ENABLED"`
}

// tool is the toolchain's own. A distribution may keep that only on the PATH.
func (e goEnv) tool() string {
	if own, err := exec.LookPath(filepath.Join(e.GOROOT, "bin", "go")); err == nil {
		return own
	}
	return "go"
}

// A call is a run of the go tool for rnet's own needs.
type call struct {
	tool, dir string
	env       []string
}

func (c call) command(args ...string) *exec.Cmd {
	cmd := exec.Command(c.tool, args...)
	cmd.Dir = c.dir
	cmd.Env = append(cmd.Environ(), c.env...)
	return cmd
}

// outsideModules runs f with a call that no go.mod or go.work of the user's bears on.
func (c call) outsideModules(f func(call) error) error {
	dir, err := os.MkdirTemp("", "rnet-go-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	c.dir = filepath.Join(dir, "empty")
	if err := errors.Join(os.Mkdir(c.dir, 0o777), os.WriteFile(filepath.Join(c.dir, "go.mod"), []byte("module empty\n"), 0o666)); err != nil {
		return err
	}
	return f(call{c.tool, c.dir, append([]string{"GOWORK=off", "GO111MODULE=on"}, c.env...)})
}

func (c call) goEnv(flags ...string) (env goEnv, err error) {
	cmd := c.command(append(append([]string{"env"}, flags...), "-json",
		"GOROOT", "GOVERSION", "GOTOOLCHAIN", "GOOS", "GOARCH", "GOFLAGS", "GOCACHE", "GOMODCACHE", "CGO_ENABLED")...)
	cmd.Stderr = os.Stderr // it may download a toolchain
	out, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(out, &env)
	}
	if err != nil {
		return env, fmt.Errorf("go env: %w", err)
	}
	return env, nil
}

var switching = regexp.MustCompile(`(?m)^go: .*; switching to (go\S+)$`)

// resolve finds the toolchain that the command would end up with. It is then pinned,
// since a switch would leave our GOROOT behind. If this errs, the tool refuses as
// it does with GOTOOLCHAIN=local.
func resolve(plain call, line commandLine) (env goEnv, err error) {
	if !line.isVersioned() {
		return plain.goEnv(line.only("C")...)
	}
	err = plain.outsideModules(func(outside call) error {
		if env, err = outside.goEnv(); err != nil {
			return err
		}
		mode := env.GOTOOLCHAIN[strings.LastIndex(env.GOTOOLCHAIN, "+")+1:]
		if mode != "auto" && mode != "path" {
			return nil
		}
		// Only the module's own go.mod says whether it needs a newer Go. A dry run reads it.
		out, _ := outside.command(append(append([]string{"install", "-n"}, line.only("tags", "modcacherw")...), line.packages...)...).CombinedOutput()
		for said := range bytes.Lines(out) {
			if bytes.HasPrefix(said, []byte("go: downloading ")) || switching.Match(said) {
				_, _ = os.Stderr.Write(said)
			}
		}
		if match := switching.FindSubmatch(out); match != nil {
			outside.env = append(outside.env, "GOTOOLCHAIN="+string(match[1])+"+"+mode)
			env, err = outside.goEnv()
		}
		return err
	})
	return env, err
}
