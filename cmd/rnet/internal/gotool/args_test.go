package gotool

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestParseArgs(t *testing.T) {
	for line, want := range map[string]struct {
		dir, packages             string
		builds, versioned, nordma bool
	}{
		"build":                                     {builds: true},
		"-C sub build -o out -v ./a ./b":            {"sub", "./a ./b", true, false, false},
		"build -C=sub --tags a,nordma .":            {"sub", ".", true, false, true},
		"build -tags nordma -tags nordmax":          {builds: true},
		"install -ldflags -tags=nordma x.test/a@v1": {"", "x.test/a@v1", true, true, false},
		"run x.test/a@latest -tags nordma":          {"", "x.test/a@latest", true, true, false},
		"run ./a me@host -h":                        {"", "./a", true, false, false},
		"run a@b.go c.go d":                         {"", "a@b.go c.go", true, false, false},
		"run":                                       {builds: true},
		"test ./... -run X -tags=nordma":            {"", "", true, false, true},
		"test . -args -tags=nordma":                 {builds: true},
		"test . -h=localhost":                       {builds: true},
		"test -run -h .":                            {builds: true},
		"test -h":                                   {},
		"mod tidy":                                  {},
		"-C":                                        {},
	} {
		got := parseArgs(strings.Fields(line))
		assert.Equal(t, want.dir, got.flags["C"], line)
		assert.Equal(t, want.packages, strings.Join(got.packages, " "), line)
		assert.Equal(t, []bool{want.builds, want.versioned, want.nordma}, []bool{got.builds(), got.isVersioned(), got.hasTag("nordma")}, line)
	}
}

func TestTheCommandLineOverridesGOFLAGS(t *testing.T) {
	line := parseArgs([]string{"build", "-mod", "vendor"})
	line.addDefaults(`-mod=mod '-tags=netgo nordma' -modcacherw`)
	assert.Equal(t, []string{"-mod=vendor", "-modcacherw"}, line.only("mod", "modcacherw", "overlay"))
	assert.True(t, line.hasTag("nordma"))
}
