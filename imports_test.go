package rnet_test

import (
	"os/exec"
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
