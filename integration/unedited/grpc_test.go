//go:build programs && linux

package unedited

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// grpcExceptions are skipped in both builds.
var grpcExceptions = []string{
	// It counts goroutines while its listener is open, so under rnet go it passes only if the
	// collector comes in time. A failure would switch off the leak check for every later test.
	"GoAwayStreamIDSmallerThanCreatedStreams",
	// Its Send races with the handler's return, and fails now and then under go test too.
	"ClientStreaming_ServerHandlerSendMsgAfterSendMsg",
}

// quickGRPC is the part that -short runs.
const quickGRPC = "^Test$/^(EmptyUnaryWithUserAgent|LargeUnary|PingPong|GracefulStop|GracefulClientOnGoAway|GoAwayThenClose|" +
	"ServerGoAway|Cancel|ClientStreaming|ServerStreaming|TLS|CZSocketMetricsSocketOption|DetailedConnectionCloseErrorPropagatesToRPCError)$"

var verdictLine = regexp.MustCompile(`(?m)^\s*--- (PASS|FAIL|SKIP): (\S+) \(`)

// A suiteRun is one run of grpc-go's package test.
type suiteRun struct {
	output      string
	err         error
	verdicts    map[string]string
	kernelBytes uint64
}

func runGRPC(t *testing.T, b build, skip []string) suiteRun {
	args := []string{"-test.v", "-test.timeout=15m", "-test.skip=^Test$/^(" + strings.Join(skip, "|") + ")$"}
	if testing.Short() {
		args = append(args, "-test.run="+quickGRPC)
	}
	before := kernelBytes(t)
	output, err := newCluster(t, b).command("grpc.test", args...).CombinedOutput()
	run := suiteRun{string(output), err, map[string]string{}, kernelBytes(t) - before}
	for _, match := range verdictLine.FindAllStringSubmatch(run.output, -1) {
		run.verdicts[match[2]] = match[1]
	}
	return run
}

// with returns the tests that got a verdict, by their names beneath the package's one Test.
func (r suiteRun) with(verdict string) (names []string) {
	for name, got := range r.verdicts {
		if parts := strings.Split(name, "/"); got == verdict && len(parts) == 2 && parts[0] == "Test" {
			names = append(names, parts[1])
		}
	}
	slices.Sort(names)
	return names
}

// logOf returns what a test printed, or the end of that.
func (r suiteRun) logOf(name string) string {
	const tail = 16 << 10
	_, log, _ := strings.Cut(r.output, "=== RUN   Test/"+name+"\n")
	if next := regexp.MustCompile(`(?m)^=== RUN   Test/[^/\n]*$`).FindStringIndex(log); next != nil {
		log = log[:next[0]]
	}
	return log[max(0, len(log)-tail):]
}

func TestGRPC(t *testing.T) {
	if !isolated(t, "grpc.test") {
		return
	}
	before := runGRPC(t, plain, grpcExceptions)
	require.NotEmpty(t, before.with("PASS"), "%v: %s", before.err, before.output)
	after := runGRPC(t, withRnet, append(before.with("FAIL"), grpcExceptions...))
	t.Logf("go test: %d pass, %d are skipped, and these fail: %v", len(before.with("PASS")), len(before.with("SKIP")), before.with("FAIL"))
	t.Logf("rnet go test: %d pass. The kernel carried %d bytes in place of %d", len(after.with("PASS")), after.kernelBytes, before.kernelBytes)

	for _, name := range after.with("FAIL") {
		t.Errorf("%s fails:\n%s", name, after.logOf(name))
	}
	// Whatever switches the leak check off also fails a test.
	require.NoError(t, after.err, "the output ends:\n%s", after.output[max(0, len(after.output)-4096):])
	assert.False(t, strings.Contains(after.output, "leak check disabled"), "the leak check is off")
	for _, name := range before.with("PASS") {
		assert.Equal(t, "PASS", after.verdicts["Test/"+name], name)
	}
	assert.Less(t, after.kernelBytes, before.kernelBytes/2, "the tests did not take the fast path")
}
