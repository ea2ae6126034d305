package goroot

import (
	"bytes"
	"fmt"
	"go/parser"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The modules that go beneath package net.
const (
	RnetModule   = "github.com/rsock-go/rnet"
	SysModule    = "golang.org/x/sys"
	PuregoModule = "github.com/ebitengine/purego"
)

// Their places in the standard library.
const (
	rnetPath   = "internal/rnet"
	twinPath   = rnetPath + "/net"
	puregoPath = rnetPath + "/purego"
)

// glue is the package that net imports. It takes the place of the module's root,
// from where net may import it, and it may import the rest.
const glue = RnetModule + "/internal/beneath"

var (
	isSource       = regexp.MustCompile(`\.(go|s|h)$`)
	isNotForLinux  = regexp.MustCompile(`_test\.go$|(^|_)(aix|darwin|dragonfly|freebsd|illumos|netbsd|openbsd|solaris|windows|zos)(_[a-z0-9]+)?\.(go|s)$`)
	generatorsLine = []byte("\n//go:build ignore\n")
)

// locate returns where a package comes from and its standard path. module is nil
// for a package of the standard library.
func (s Sources) locate(importPath string) (module fs.FS, dir, std string) {
	switch importPath {
	case "net":
		return nil, "", twinPath
	case glue:
		return s.Rnet, strings.TrimPrefix(glue, RnetModule+"/"), rnetPath
	}
	for _, m := range []struct {
		path, std string
		files     fs.FS
	}{{RnetModule, rnetPath, s.Rnet}, {SysModule, rnetPath + "/sys", s.Sys}, {PuregoModule, puregoPath, s.Purego}} {
		if rest, ok := strings.CutPrefix(importPath+"/", m.path+"/"); ok {
			return m.files, path.Clean(rest), path.Join(m.std, rest)
		}
	}
	return nil, "", importPath
}

// addPackages copies the glue and all that it imports, for every architecture and tag.
func (s Sources) addPackages(changed files) error {
	queue := []string{glue}
	for i := 0; i < len(queue); i++ {
		module, dir, std := s.locate(queue[i])
		entries, err := fs.ReadDir(module, dir)
		if err != nil {
			return fmt.Errorf("reading the source of %s: %w", queue[i], err)
		}
		for _, entry := range entries {
			name := entry.Name()
			if !isSource.MatchString(name) || isNotForLinux.MatchString(name) {
				continue
			}
			data, err := fs.ReadFile(module, path.Join(dir, name))
			if err == nil && bytes.Contains(append([]byte("\n"), data...), generatorsLine) {
				continue
			}
			if err == nil && path.Ext(name) == ".go" {
				data, err = s.rewriteImports(name, data, func(imported string) {
					if !slices.Contains(queue, imported) {
						queue = append(queue, imported)
					}
				})
			}
			if err != nil {
				return fmt.Errorf("reading the source of %s: %w", queue[i], err)
			}
			changed[path.Join("src", std, name)] = data
		}
	}
	return isolatePurego(changed)
}

// rewriteImports gives each import its standard path, and reports those that need copying.
func (s Sources) rewriteImports(name string, data []byte, needs func(importPath string)) ([]byte, error) {
	f, err := parse(name, data, parser.ImportsOnly)
	if err != nil {
		return nil, err
	}
	for _, spec := range f.Imports {
		imported, _ := strconv.Unquote(spec.Path.Value)
		module, _, std := s.locate(imported)
		if f.replace(spec.Path.Pos(), spec.Path.End(), strconv.Quote(std)); module != nil {
			needs(imported)
		}
	}
	return f.edited(), nil
}
