package goroot

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	// manifestName is written last, and its time is that of the root's last use.
	manifestName = "rnet.json"
	// scratchPrefix starts the name of a root that is being made or removed.
	scratchPrefix = "scratch-"

	// A root is removed when it has not been used for this long, as Go's own cache entries are.
	rootLifetime    = 5 * 24 * time.Hour
	scratchLifetime = time.Hour
)

type manifest struct {
	Original string
	// Sizes has every file and link.
	Sizes map[string]int64
}

func readManifest(dir string) (m manifest, err error) {
	data, err := os.ReadFile(filepath.Join(dir, manifestName))
	if err == nil {
		err = json.Unmarshal(data, &m)
	}
	return m, err
}

// Original returns the GOROOT that root was made from, or root if it is none of ours.
func Original(root string) string {
	if m, err := readManifest(root); err == nil && m.Original != "" {
		return m.Original
	}
	return root
}

// isWhole notices what a cleaner of old files, or a crash of the machine, has done to a root.
func isWhole(dir string) bool {
	m, err := readManifest(dir)
	for name, size := range m.Sizes {
		if info, err := os.Lstat(filepath.Join(dir, name)); err != nil || info.Size() != size {
			return false
		}
	}
	return err == nil && len(m.Sizes) > 0
}

// A Cache is a folder of patched roots. A root appears there by a rename, whole,
// and never changes. So any number of processes may share it, and be killed.
type Cache struct {
	Dir string
	// Maker differs whenever the code of this package, or the sources, may.
	Maker []byte
	// Sources is called only if a root has to be made.
	Sources func() (Sources, error)
}

// Root returns the patched GOROOT for a toolchain. It looks at package net each time.
func (c Cache) Root(t Toolchain) (string, error) {
	changed, err := patchGo(t)
	if err != nil {
		return "", fmt.Errorf("%s in %s: %w", t.Version, t.Root, err)
	}
	key := sha256.New()
	fmt.Fprintf(key, "%x %q %q\n", c.Maker, t.Root, t.Version)
	for _, name := range slices.Sorted(maps.Keys(changed)) {
		fmt.Fprintf(key, "%q %x\n", name, sha256.Sum256(changed[name]))
	}
	dir := filepath.Join(c.Dir, fmt.Sprintf("%x", key.Sum(nil)[:12]))
	now := time.Now()
	_ = os.Chtimes(filepath.Join(dir, manifestName), now, now)
	if isWhole(dir) {
		return dir, nil
	}
	sources, err := c.Sources()
	if err != nil {
		return "", err
	}
	if err := sources.addPackages(changed); err != nil {
		return "", err
	}
	c.prune()
	if err := c.make(dir, t.Root, changed); err != nil {
		return "", fmt.Errorf("making a GOROOT in %s: %w", c.Dir, err)
	}
	return dir, nil
}

func (c Cache) scratch() string { return filepath.Join(c.Dir, scratchPrefix+rand.Text()) }

func (c Cache) make(dir, original string, changed files) error {
	scratch := c.scratch()
	defer os.RemoveAll(scratch)
	made, err := write(scratch, original, changed)
	if err != nil {
		return err
	}
	m := manifest{original, map[string]int64{}}
	for _, name := range made {
		info, err := os.Lstat(filepath.Join(scratch, name))
		if err != nil {
			return err
		}
		m.Sizes[name] = info.Size()
	}
	data, _ := json.Marshal(m)
	if err := os.WriteFile(filepath.Join(scratch, manifestName), data, 0o666); err != nil {
		return err
	}
	if os.Rename(scratch, dir) == nil || isWhole(dir) { // another build may have been quicker
		return nil
	}
	// A damaged root is mended in place, file by file, since another build may be doing the same, or be done.
	for _, name := range append(made, manifestName) {
		if err := os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o777); err != nil {
			return err
		}
		if err := os.Rename(filepath.Join(scratch, name), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

// prune removes the roots that nobody uses, and what interrupted builds have left.
func (c Cache) prune() {
	entries, _ := os.ReadDir(c.Dir)
	for _, entry := range entries {
		dir, lifetime := filepath.Join(c.Dir, entry.Name()), rootLifetime
		info, err := os.Stat(filepath.Join(dir, manifestName))
		if err != nil {
			info, err = entry.Info()
		}
		if strings.HasPrefix(entry.Name(), scratchPrefix) {
			lifetime = scratchLifetime
		}
		if doomed := c.scratch(); err == nil && time.Since(info.ModTime()) > lifetime && os.Rename(dir, doomed) == nil {
			_ = os.RemoveAll(doomed)
		}
	}
}
