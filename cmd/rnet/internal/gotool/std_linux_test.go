//go:build programs

package gotool_test

import (
	"bytes"
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// exceptions are the tests that pass only without rnet. docs/go.md lists them too.
var exceptions = map[string]string{
	"net.TestSendfile":                        "sendfile",
	"net.TestSendfileWithExactLimit":          "sendfile",
	"net.TestSendfileWithLimitLargerThanFile": "sendfile",
	"net.TestSendfileParts":                   "sendfile",
	"net.TestSendfileSeeked":                  "sendfile",
	"net.TestSendfileWithLargeFile":           "sendfile",
	"net.TestSplice":                          "splice",
	"net.TestBuffers_WriteTo":                 "writev",
	"net/http.TestLinuxSendfile":              "sendfile",
}

// complaints are all that an excepted test may say, by the system call that it asserts.
var complaints = map[string]string{
	"sendfile": `SendFile was not called|no sendfile system call|RNG seed`,
	"splice":   `expected poll.Splice to be called`,
	"writev":   `write calls = 0|writev call sum  = 0`,
}

// skipWhenNested is for TestOmitHTTP2, which runs its own suite again. The outer run has a -skip of its own.
const skipWhenNested = "GOFLAGS=-skip=^TestLinuxSendfile$"

// needInternet would fail either way, after minutes of retries.
const needInternet = `^(TestLookup(Google|Gmail|CNAME$|NoData$|NoSuchHost$).*|TestBogoSuite)$`

type outcome struct {
	action string
	said   []string
}

// outcomesOf runs go test in a network namespace that has only loopback.
func outcomesOf(s shell, tool []string, pkg string) map[string]*outcome {
	isolated := []string{"--net", "sh", "-c", `ip link set lo up && exec "$@"`, "sh"}
	if os.Geteuid() != 0 {
		isolated = append([]string{"--map-root-user"}, isolated...)
	}
	flags := []string{"test", "-json", "-count=1", "-vet=off", "-timeout=8m", "-skip", needInternet, pkg}
	if testing.Short() {
		flags = append(flags, "-short")
	}
	cmd := s.command("unshare", slices.Concat(isolated, tool, flags)...)
	cmd.Stderr = os.Stderr
	out, _ := cmd.Output() // some tests need the Internet
	outcomes := map[string]*outcome{}
	for line := range bytes.Lines(out) {
		var event struct{ Action, Test, Output string }
		require.NoError(s.t, json.Unmarshal(line, &event), "%s", line)
		if outcomes[event.Test] == nil {
			outcomes[event.Test] = new(outcome)
		}
		if o := outcomes[event.Test]; event.Output != "" {
			o.said = append(o.said, event.Output)
		} else {
			o.action = event.Action
		}
	}
	require.Greater(s.t, len(outcomes), 100, "%s", out)
	for name, o := range outcomes {
		said := strings.Join(o.said, "")
		require.False(s.t, strings.Contains("\n"+said, "\npanic: ") && o.action != "pass", "%v ended in %s:\n%.6000s", tool, name, said)
	}
	return outcomes
}

func TestStandardLibrary(t *testing.T) {
	eachToolchain(t, func(t *testing.T, toolchain string) {
		for _, pkg := range []string{"net", "net/http", "crypto/tls"} {
			t.Run(strings.ReplaceAll(pkg, "/", "_"), func(t *testing.T) {
				// In a module they would have its GODEBUG defaults.
				compareSuites(shell{t, t.TempDir(), []string{toolchain, "GOWORK=off", skipWhenNested}}, pkg)
			})
		}
	})
}

func compareSuites(s shell, pkg string) {
	t := s.t
	s.rnetGo("build", pkg) // what needs downloading comes now
	ours, plain := outcomesOf(s, []string{rnet, "go"}, pkg), outcomesOf(s, []string{"go"}, pkg)
	assert.NotContains(t, strings.Join(ours[""].said, ""), "Too many goroutines")
	passed, excepted := 0, map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(plain)) {
		top, _, _ := strings.Cut(name, "/")
		switch got, call := ours[name], exceptions[pkg+"."+top]; {
		case name == "" || plain[name].action != "pass":
		case got == nil:
			// Some subtests are named after a port or a time.
			if ours[top] == nil || ours[top].action != "pass" {
				t.Errorf("%s did not run", name)
			}
		case got.action == "pass":
			passed++
		case got.action == "fail" && call != "":
			excepted[top] = true
			for _, line := range got.said {
				if strings.Contains(line, "_test.go:") {
					assert.Regexp(t, complaints[call], line, name)
				}
			}
		default:
			t.Errorf("%s passes without rnet, and with it: %s\n%.6000s", name, got.action, strings.Join(got.said, ""))
		}
	}
	if plain[""].action == "pass" && len(excepted) == 0 {
		assert.Equal(t, "pass", ours[""].action, "%.6000s", ours[""].said)
	}
	t.Logf("%d tests and subtests pass both ways. Excepted: %v", passed, slices.Sorted(maps.Keys(excepted)))
}

// The comparison would prove nothing if the suites stayed on kernel TCP.
func TestStandardSuitesGetPaths(t *testing.T) {
	out := newModule(t, "RNET_LOG=info").rnetGo("test", "-v", "-vet=off", "-count=1", "-run", "^TestTCPStress$", "-short", "net")
	assert.Contains(t, out, hasPath)
}

func TestExceptionsAreDocumented(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/go.md")
	require.NoError(t, err)
	for test := range exceptions {
		assert.Contains(t, string(page), "`"+test[strings.LastIndex(test, ".")+1:]+"`")
	}
}
