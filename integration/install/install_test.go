//go:build programs && linux

package install

import (
	"debug/elf"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/test/leakcheck"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

func TestInstall(t *testing.T) {
	version := nextVersion(t)
	repository, thirdParty := tagRepository(t, version), thirdPartyProxy(t)
	// A cache of its own keeps this made-up release from the user's. The routes
	// share one, so that gRPC compiles once.
	cache := t.TempDir()
	user := shell{env: ownGit}.with("GOENV=off", "GOWORK=off", "GOMODCACHE="+cache, "GOFLAGS=-modcacherw -buildvcs=false",
		"GOTOOLCHAIN=local", "GOSUMDB=off", "CGO_ENABLED=0", "RNET_TRANSPORTS=shm,tcp")

	for route, env := range map[string][]string{
		"git": {
			"GOPRIVATE=" + owner, "GONOPROXY=" + owner, "GOPROXY=" + thirdParty, "GIT_CONFIG_COUNT=2",
			"GIT_CONFIG_KEY_1=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_1=https://" + library,
		},
		"zip": {"GOPRIVATE=", "GONOPROXY=", "GOPROXY=file://" + zipModules(t, repository, version) + "," + thirdParty},
	} {
		t.Run(route, func(t *testing.T) {
			for _, dir := range []string{owner, "cache/download/" + owner, "cache/vcs"} {
				require.NoError(t, os.RemoveAll(filepath.Join(cache, dir)))
			}
			user := user.with(env...)
			t.Run("library", func(t *testing.T) { testLibrary(t, user, version) })
			t.Run("grpc", func(t *testing.T) { testGRPC(t, user, version) })
			t.Run("command", func(t *testing.T) { testCommand(t, user, version) })
		})
	}
}

func testLibrary(t *testing.T, user shell, version string) {
	user = newModule(t, user, "echo", library+"@"+version)
	linked := linkedModules(t, user, buildAndEcho(t, user))
	assert.Equal(t, version, linked[library])
	assert.Equal(t, []string{"github.com/ebitengine/purego", library, "golang.org/x/sys"}, slices.Sorted(maps.Keys(linked)))

	program, err := elf.Open(buildAndEcho(t, user, "-tags", "nordma"))
	require.NoError(t, err)
	defer program.Close()
	for _, segment := range program.Progs {
		assert.NotContains(t, []elf.ProgType{elf.PT_INTERP, elf.PT_DYNAMIC}, segment.Type, "not static")
	}
}

// testGRPC asks only for the nested module, whose go.mod must bring the library.
func testGRPC(t *testing.T, user shell, version string) {
	user = newModule(t, user, "grpcecho", library+"/rnetgrpc@"+version)
	linked := linkedModules(t, user, buildAndEcho(t, user))
	assert.Equal(t, version, linked[library])
	assert.Equal(t, version, linked[library+"/rnetgrpc"])
}

func testCommand(t *testing.T, user shell, version string) {
	user.dir = t.TempDir()
	user.with("GOBIN="+user.dir).run(t, "go", "install", library+"/cmd/rnet@"+version)
	program := filepath.Join(user.dir, "rnet")
	assert.Equal(t, version, linkedModules(t, user, program)[library])
	assert.Contains(t, user.run(t, program, "help"), "doctor")
}

// newModule makes a module of a program in testdata, and adds a dependency.
func newModule(t *testing.T, user shell, program, dependency string) shell {
	user.dir = t.TempDir()
	require.NoError(t, os.CopyFS(user.dir, os.DirFS(filepath.Join("testdata", program))))
	user.run(t, "go", "mod", "init", "example.invalid/"+program)
	user.run(t, "go", "get", dependency)
	return user
}

func buildAndEcho(t *testing.T, user shell, flags ...string) (program string) {
	const message = "there and back"
	program = filepath.Join(t.TempDir(), "program")
	user.run(t, "go", slices.Concat([]string{"build", "-o", program}, flags)...)
	assert.Equal(t, message, user.run(t, program, message))
	return program
}

// linkedModules gives the version of each published module in a program.
func linkedModules(t *testing.T, user shell, program string) map[string]string {
	versions := map[string]string{}
	for line := range strings.Lines(user.run(t, "go", "version", "-m", program)) {
		if f := strings.Fields(line); len(f) >= 3 && (f[0] == "dep" || f[0] == "mod") && f[2] != "(devel)" {
			versions[f[1]] = f[2]
		}
	}
	return versions
}
