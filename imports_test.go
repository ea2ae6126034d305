package rnet_test

import (
	"cmp"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// go.mod also requires what the examples and tests use.
func TestAProgramLinksOnlySysAndPurego(t *testing.T) {
	skipOnRealDevice(t) // a guest has no go command
	list := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{with .Module}}{{.Path}}{{else}}{{.ImportPath}}{{end}}")
	list.Env = append(list.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH=amd64")
	out, err := list.Output()
	require.NoError(t, err)
	linked := slices.Compact(slices.Sorted(strings.FieldsSeq(string(out))))
	assert.NotContains(t, linked, "os/user", "it links the C library wherever cgo is on")

	modules := slices.DeleteFunc(linked, func(path string) bool {
		site, _, _ := strings.Cut(path, "/")
		return !strings.Contains(site, ".")
	})
	assert.Equal(t, []string{"github.com/ebitengine/purego", "github.com/rsock-go/rnet", "golang.org/x/sys"}, modules)
}

// layers is the table of docs/architecture.md. A package imports only from the
// rows below its own. A name covers the folders beneath it that have no entry.
var layers = [][]string{
	{"internal/test"},
	{"examples", "cmd/rnet", "bench", "integration"},
	{"rnetgrpc", "rnethttp", "rnetprom"},
	{"internal/series"},
	{"."},
	{"internal/beneath"},
	{"internal/negotiate", "internal/lending"},
	{"internal/anchor", "internal/beacon"},
	{"rsock"},
	{"internal/engine/stack"},
	{"internal/engine/stream"},
	{"internal/engine/queuepair", "internal/engine/relay"},
	{"internal/engine/progress", "internal/engine/buffers", "internal/engine/failure"},
	{"internal/engine/sizing"},
	{"internal/engine/stats", "internal/engine/wire", "internal/engine/acceptqueue"},
	{"rsock/credits", "rsock/ring", "internal/anchor/rules"},
	{"ibv/rdmacore", "ibv/shm", "ibv/ibvtest"},
	{"ibv/internal"},
	{"ibv"},
	{"internal/leaf"},
}

// forbidden are imports that point down, and are wrong all the same.
var forbidden = []struct{ from, to, why string }{
	{`^examples/`, `^internal/`, "an example shows what any program can do"},
	{`^(cmd/|bench|integration|rnet)`, `^internal/(beneath|negotiate|lending|anchor|engine)`, "programs stand on the public API"},
	{`^(rsock|internal/(engine|anchor))`, `^ibv/`, "the engine asks what a device can do, never what it is"},
	{`^(internal/(engine/(wire|stats)|anchor/rules)|rsock/)`, `^(ibv|internal/leaf)`, "these are pure"},
	{`^internal/leaf/`, `.`, "a leaf imports nothing of ours"},
}

// layerOf returns the longest entry that covers pkg, and its row or else -1.
func layerOf(pkg string) (entry string, row int) {
	row = -1
	for i, names := range layers {
		for _, name := range names {
			if strings.HasPrefix(pkg+"/", name+"/") && len(name) > len(entry) {
				entry, row = name, i
			}
		}
	}
	return entry, row
}

func TestImportsPointDownTheLayers(t *testing.T) {
	skipOnRealDevice(t)
	for _, system := range []string{"linux", "windows"} {
		list := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "work")
		list.Env = append(list.Environ(), "GOOS="+system)
		out, err := list.Output()
		require.NoError(t, err)
		for line := range strings.Lines(string(out)) {
			var ours []string
			for path := range strings.FieldsSeq(line) {
				if rest, ok := strings.CutPrefix(path, "github.com/rsock-go/rnet"); ok {
					ours = append(ours, cmp.Or(strings.TrimPrefix(rest, "/"), "."))
				}
			}
			checkImports(t, ours[0], ours[1:])
		}
	}
}

func checkImports(t *testing.T, pkg string, imports []string) {
	t.Helper()
	entry, row := layerOf(pkg)
	assert.NotEqual(t, -1, row, "%s needs a place in the table", pkg)
	for _, imported := range imports {
		importedEntry, importedRow := layerOf(imported)
		assert.True(t, importedRow > row || importedEntry == entry, "%s imports %s, which is not below it", pkg, imported)
		for _, rule := range forbidden {
			if regexp.MustCompile(rule.from).MatchString(pkg) {
				assert.NotRegexp(t, rule.to, imported, "%s: %s", pkg, rule.why)
			}
		}
	}
}
