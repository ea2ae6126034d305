// Package gotool runs the go tool with rnet beneath package net.
package gotool

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/rsock-go/rnet/cmd/rnet/internal/goroot"
)

// Prepare returns the run of the go tool that does what args say. notice is told
// what the user would not expect.
func Prepare(args []string, notice func(string)) (*exec.Cmd, error) {
	tool, err := exec.LookPath("go")
	if err != nil {
		return nil, fmt.Errorf("it needs the go tool: %w", err)
	}
	plain := call{tool: tool}
	// A test that rnet go runs may run it in turn.
	if root := os.Getenv("GOROOT"); root != "" {
		plain.env = []string{"GOROOT=" + goroot.Original(root)}
	}
	line := parseArgs(args)
	if !line.builds() {
		return plain.command(args...), nil
	}
	env, err := resolve(plain, line)
	if err != nil {
		return nil, err
	}
	line.addDefaults(env.GOFLAGS)
	switch {
	case env.GOOS != "linux":
		notice("the fast paths need Linux, so this build for " + env.GOOS + " is a plain one")
		return plain.command(args...), nil
	case line.has("compiler") && line.flags["compiler"] != "gc":
		return nil, fmt.Errorf("-compiler=%s has a package net of its own, which rnet cannot patch", line.flags["compiler"])
	case !filepath.IsAbs(env.GOCACHE):
		return nil, errors.New("it needs Go's build cache: set GOCACHE to the absolute path of a folder")
	}
	if err := checkOverlay(env, line); err != nil {
		return nil, err
	}

	cache := goroot.Cache{Dir: filepath.Join(env.GOCACHE, "rnet"), Sources: func() (goroot.Sources, error) { return findSources(env) }}
	if cache.Maker, err = identity(); err != nil {
		return nil, fmt.Errorf("reading its own executable: %w", err)
	}
	root, err := cache.Root(goroot.Toolchain{Root: env.GOROOT, Version: env.GOVERSION})
	if err != nil {
		return nil, err
	}
	if programs := noLongerStatic(plain, env, line); len(programs) > 0 {
		notice(fmt.Sprintf("%s will no longer be static: for RDMA it needs glibc's loader, %s. With -tags nordma it stays static, and has shm.",
			strings.Join(programs, ", "), loaders[env.GOARCH]))
	}
	if linksStaticC(env, line) && goroot.UsesPurego(env.GOARCH) && !line.hasTag("nordma") {
		notice("a program that is linked with -static has shm, and no RDMA. -tags nordma leaves that out.")
	}
	return call{tool: env.tool(), env: []string{"GOROOT=" + root, "GOTOOLCHAIN=local"}}.command(args...), nil
}
