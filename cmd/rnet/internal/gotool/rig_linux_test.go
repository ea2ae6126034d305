//go:build programs

package gotool_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/cmd/rnet/internal/goroot"
)

// toolchains has a version of each supported release. With -short only the installed Go is used.
var toolchains = []string{"go1.26.8", "go1.27.3"}

// rnet is the command, built so that it cannot know where its checkout is.
var rnet string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "rnet-test-")
	if err == nil {
		defer os.RemoveAll(dir)
		rnet = filepath.Join(dir, "rnet")
		build := exec.Command("go", "build", "-trimpath", "-o", rnet, "../..")
		build.Stderr = os.Stderr
		err = build.Run()
	}
	if err != nil {
		fmt.Println("building rnet:", err)
		os.Exit(1)
	}
	m.Run()
}

func eachToolchain(t *testing.T, test func(t *testing.T, toolchain string)) {
	require.Len(t, toolchains, len(goroot.Releases))
	if testing.Short() {
		test(t, "GOTOOLCHAIN=local")
		return
	}
	for _, version := range toolchains {
		t.Run(version, func(t *testing.T) { test(t, "GOTOOLCHAIN="+version) })
	}
}

func needsManyBuilds(t *testing.T) {
	if testing.Short() {
		t.Skip("it compiles the standard library again")
	}
}

// A shell runs programs in a folder, with additions to the environment.
type shell struct {
	t   *testing.T
	dir string
	env []string
}

// newModule returns a shell in a copy of testdata/programs. Its go line is old, so
// that rnet has old GODEBUG defaults, such as asynctimerchan=1.
func newModule(t *testing.T, env ...string) shell {
	s := shell{t, t.TempDir(), append([]string{"GOWORK=", "GOFLAGS=-buildvcs=false"}, env...)}
	require.NoError(t, os.CopyFS(s.dir, os.DirFS("testdata/programs")))
	s.write("go.mod", "module example.test/programs\n\ngo 1.22\n")
	return s
}

func (s shell) with(env ...string) shell { return shell{s.t, s.dir, slices.Concat(s.env, env)} }
func (s shell) path(name string) string  { return filepath.Join(s.dir, name) }

func (s shell) write(name, content string) {
	require.NoError(s.t, os.MkdirAll(filepath.Dir(s.path(name)), 0o777))
	require.NoError(s.t, os.WriteFile(s.path(name), []byte(content), 0o666))
}

func (s shell) command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(s.t.Context(), program, args...)
	cmd.Dir = s.dir
	cmd.Env = append(slices.DeleteFunc(cmd.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "RNET_") }), s.env...)
	return cmd
}

// exits returns all that a program has written, once it has ended with the code.
func (s shell) exits(code int, program string, args ...string) string {
	s.t.Helper()
	cmd := s.command(program, args...)
	out, err := cmd.CombinedOutput()
	require.Equal(s.t, code, cmd.ProcessState.ExitCode(), "%v: %v\n%s", cmd, err, out)
	return string(out)
}

func (s shell) run(program string, args ...string) string {
	s.t.Helper()
	return s.exits(0, program, args...)
}

func (s shell) rnetGo(args ...string) string {
	s.t.Helper()
	return s.run(rnet, append([]string{"go"}, args...)...)
}

// goEnv downloads the toolchain, if that is needed.
func (s shell) goEnv(name string) string {
	out, err := s.command("go", "env", name).Output()
	require.NoError(s.t, err)
	return strings.TrimSpace(string(out))
}
