// Package goroot makes a GOROOT whose package net has rnet beneath it.
//
// It is a tree of links to the real one, with these changes:
//   - net and syscall divert their calls (net.go);
//   - internal/rnet has rnet, x/sys and purego as standard packages (packages.go),
//     so that a program's own modules are neither needed nor disturbed;
//   - internal/rnet/net is the twin of net that those import, or they would form a cycle (twin.go);
//   - the runtime's entry point lets our purego stand back for a program's own (purego.go).
package goroot

import (
	"errors"
	"fmt"
	"go/version"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// Releases are those whose package net has been studied.
var Releases = []string{"go1.26", "go1.27"}

// A Toolchain is an installed Go.
type Toolchain struct {
	Root string
	// Version is as go env prints it.
	Version string
}

// Sources are the modules that go beneath package net.
type Sources struct {
	Rnet, Sys, Purego fs.FS
}

// files holds contents by their path in a GOROOT, with slashes.
type files map[string][]byte

// unrecognised is the error for a Go that cannot be patched.
func unrecognised(format string, args ...any) error {
	return fmt.Errorf("not the Go that this rnet knows: %s", fmt.Sprintf(format, args...))
}

// patchGo returns the files that differ from the toolchain's own, and the twin.
func patchGo(t Toolchain) (files, error) {
	release, _, _ := strings.Cut(t.Version, " ") // experiments follow
	if !slices.Contains(Releases, version.Lang(release)) {
		return nil, unrecognised("it supports %s. Choose one with GOTOOLCHAIN, or install a newer rnet", strings.Join(Releases, " and "))
	}
	changed := files{}
	for _, patch := range []func(string, files) error{patchNet, patchSyscall, addTwin, patchEntry} {
		if err := patch(t.Root, changed); err != nil {
			return nil, err
		}
	}
	return changed, nil
}

// write fills dir with the changed files, and with links to all else that root has.
// It returns the paths that it has made.
func write(dir, root string, changed files) (made []string, err error) {
	holdsChange := map[string]bool{}
	for name, data := range changed {
		for parent := path.Dir(name); parent != "."; parent = path.Dir(parent) {
			holdsChange[parent] = true
		}
		if err := os.MkdirAll(filepath.Join(dir, path.Dir(name)), 0o777); err != nil {
			return nil, err
		}
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o666); err != nil {
			return nil, err
		}
		made = append(made, name)
	}
	// This is no fs.WalkDir, since a folder to enter may be a link, as Debian's src is.
	for folders := []string{"."}; len(folders) > 0; folders = folders[1:] {
		entries, err := os.ReadDir(filepath.Join(root, folders[0]))
		if err = errors.Join(err, os.MkdirAll(filepath.Join(dir, folders[0]), 0o777)); err != nil {
			return nil, err
		}
		for _, entry := range entries {
			name := path.Join(folders[0], entry.Name())
			// A pattern such as net/... does not follow links to folders.
			if holdsChange[name] || entry.IsDir() && strings.HasPrefix(name, "src/net/") && entry.Name() != "testdata" {
				folders = append(folders, name)
			} else if changed[name] == nil {
				if err := os.Symlink(filepath.Join(root, name), filepath.Join(dir, name)); err != nil {
					return nil, err
				}
				made = append(made, name)
			}
		}
	}
	return made, nil
}
