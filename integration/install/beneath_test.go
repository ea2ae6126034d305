//go:build programs && linux

package install

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const hasPath = "connection has a path"

// oldPurego has other assembly than rnet's own.
const oldPurego = "github.com/ebitengine/purego@v0.9.1"

// logOf returns all that a program writes, with rnet's log.
func logOf(t *testing.T, user shell, program string) string {
	return user.with("RNET_LOG=info").run(t, "sh", "-c", "bin/"+program+" 2>&1")
}

// An installed rnet builds programs that have an rnet or a purego of their own, and
// in the same run one that has neither.
func TestGoWithSecondCopies(t *testing.T) {
	version, bin := nextVersion(t), t.TempDir()
	tree := tagRepository(t, version)
	shell{bin, []string{"GOWORK=off"}}.run(t, "go", "mod", "download", oldPurego)
	user := shell{dir: bin}.with("GOENV=off", "GOWORK=off", "GOMODCACHE="+t.TempDir(), "GOFLAGS=-modcacherw -buildvcs=false -mod=mod",
		"GOSUMDB=off", "GOPRIVATE=", "GONOPROXY=", "GOPROXY=file://"+zipModules(t, tree, version)+","+thirdPartyProxy(t), "GOBIN="+bin, "GOTOOLCHAIN=local")
	user.run(t, "go", "install", library+"/cmd/rnet@"+version)

	for _, c := range []struct{ name, requires, programs, toNet string }{
		{"this version", "require " + library + " " + version, "library adopt purego neither", "shm"},
		{"the release", "require " + library + " v0.0.0\nreplace " + library + " => " + extractRelease(t), "library purego neither", "tcp"},
		{"an old purego", "require " + strings.Replace(oldPurego, "@", " ", 1), "purego neither", ""},
	} {
		for _, cgo := range []string{"CGO_ENABLED=0", "CGO_ENABLED=1"} {
			t.Run(c.name+"/"+cgo, func(t *testing.T) {
				user := user.with(cgo)
				user.dir = t.TempDir()
				writeFile(t, filepath.Join(user.dir, "go.mod"), []byte("module example.test/user\n\ngo 1.26.0\n\n"+c.requires+"\n"))
				for program := range strings.FieldsSeq(c.programs) {
					require.NoError(t, os.CopyFS(filepath.Join(user.dir, program), os.DirFS("testdata/beneath/"+program)))
				}
				user.run(t, filepath.Join(bin, "rnet"), "go", "build", "-o", "bin/", "./...")
				wants := map[string][]string{
					"library": {"library: shm\n", "only TCP: tcp\n", "to net: " + c.toNet + "\n", hasPath},
					"adopt":   {"adopted: shm\n", "got hello, and then refused: true\n"},
					"purego":  {"sorted [1 2 3]\n", hasPath},
					"neither": {hasPath},
				}
				for program := range strings.FieldsSeq(c.programs) {
					said := logOf(t, user, program)
					for _, want := range wants[program] {
						assert.Contains(t, said, want, program)
					}
				}
			})
		}
	}
}
