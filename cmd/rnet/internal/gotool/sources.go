package gotool

import (
	"cmp"
	"crypto/sha256"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strings"
	_ "unsafe" // for go:linkname

	_ "github.com/rsock-go/rnet" // for ownSource
	"github.com/rsock-go/rnet/cmd/rnet/internal/goroot"
)

// ownSource is rnet's source as this command was built from it.
//
//go:linkname ownSource github.com/rsock-go/rnet.source
var ownSource embed.FS

// identity is a hash of this command, and so of its source and of its modules' versions.
func identity() ([]byte, error) {
	name, err := os.Executable()
	if err != nil {
		return nil, err
	}
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, f)
	return hash.Sum(nil), err
}

func findSources(env goEnv) (s goroot.Sources, err error) {
	s.Rnet = ownSource
	if s.Sys, err = findModule(env, dependency(goroot.SysModule)); err == nil {
		s.Purego, err = findModule(env, dependency(goroot.PuregoModule))
	}
	return s, err
}

// dependency returns the version of a module that this command was built with.
// Where it links none, or a copy in a folder, that is the one in rnet's go.mod.
func dependency(path string) debug.Module {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, m := range info.Deps {
			if used := cmp.Or(m.Replace, m); m.Path == path && used.Sum != "" {
				return *used
			}
		}
	}
	find := func(file, prefix string) string {
		data, _ := ownSource.ReadFile(file)
		if match := regexp.MustCompile(`(?m)\b` + regexp.QuoteMeta(prefix) + ` (\S+)`).FindSubmatch(data); match != nil {
			return string(match[1])
		}
		return ""
	}
	version := find("go.mod", path)
	return debug.Module{Path: path, Version: version, Sum: find("go.sum", path+" "+version)}
}

// findModule takes a module from the module cache, and downloads it if need be.
func findModule(env goEnv, m debug.Module) (fs.FS, error) {
	// The tool would want more than a build has left in the cache, which matters offline.
	dir, download := filepath.Join(env.GOMODCACHE, m.Path+"@"+m.Version), filepath.Join(env.GOMODCACHE, "cache/download", m.Path, "@v", m.Version)
	sum, _ := os.ReadFile(download + ".ziphash")
	if strings.TrimSpace(string(sum)) == m.Sum && exists(dir) && !exists(download+".partial") {
		return os.DirFS(dir), nil
	}

	var got struct{ Dir, Sum, Error string }
	// The sum is known, so no database is asked. GOFLAGS may say -mod=vendor.
	tool := call{tool: env.tool(), env: []string{"GOROOT=" + env.GOROOT, "GOTOOLCHAIN=local", "GOFLAGS=-mod=mod", "GOSUMDB=off"}}
	err := tool.outsideModules(func(outside call) error {
		cmd := outside.command("mod", "download", "-json", m.Path+"@"+m.Version)
		cmd.Stderr = os.Stderr
		out, err := cmd.Output()
		if json.Unmarshal(out, &got) == nil && got.Error != "" {
			return errors.New(got.Error)
		}
		return err
	})
	if err == nil && got.Sum != m.Sum {
		err = fmt.Errorf("its checksum is %s, and should be %s", got.Sum, m.Sum)
	}
	if err != nil {
		return nil, fmt.Errorf("rnet needs %[1]s@%[2]s in the module cache, where 'go mod download %[1]s@%[2]s' puts it: %[3]w", m.Path, m.Version, err)
	}
	return os.DirFS(got.Dir), nil
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}
