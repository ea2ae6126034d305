//go:build linux && (amd64 || arm64) && !nordma

package ccall

import (
	"cmp"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"runtime/trace"
	"slices"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// probe compiles testdata/probe.c and finds a function in it.
func probe(t testing.TB, name string) uintptr {
	compiler, err := exec.LookPath(cmp.Or(os.Getenv("CC"), "cc"))
	if err != nil {
		t.Skip("needs a C compiler")
	}
	path := filepath.Join(t.TempDir(), "probe.so")
	out, err := exec.CommandContext(t.Context(), compiler, "-O1", "-shared", "-fPIC", "-pthread", "-o", path, "testdata/probe.c").CombinedOutput()
	require.NoError(t, err, "%s", out)
	library, err := purego.Dlopen(path, purego.RTLD_NOW)
	require.NoError(t, err)
	fn, err := purego.Dlsym(library, name)
	require.NoError(t, err)
	return fn
}

var ways = map[string]func(fn, a, b, c uintptr) Site{"direct": Direct, "plain": Plain}

func TestArgumentsAndResultPassWhole(t *testing.T) {
	mix := probe(t, "mix")
	for name, way := range ways {
		site := way(mix, 1<<32, 2<<32, 3<<32)
		assert.EqualValues(t, -319, site.Call(), name)
	}
}

func TestOnlyAPlainCallTellsTheScheduler(t *testing.T) {
	mix := probe(t, "mix")
	for name, way := range ways {
		site, before := way(mix, 0, 0, 0), runtime.NumCgoCall()
		site.Call()
		assert.Equal(t, name == "direct" && Enabled(), runtime.NumCgoCall() == before, name)
	}
}

// A release that is new to this test needs its g, asmcgocall and signal handlers read,
// and then a place in the build constraints.
func TestThisReleaseCallsDirectly(t *testing.T) {
	info, _ := debug.ReadBuildInfo()
	special := slices.ContainsFunc(info.Settings, func(s debug.BuildSetting) bool {
		return slices.Contains([]string{"-race", "-msan", "-asan"}, s.Key) || strings.Contains(s.Value, "nodirectcall")
	})
	assert.True(t, Enabled() || special)
}

func TestCRunsOnTheThreadsStack(t *testing.T) {
	site := Direct(probe(t, "on_thread_stack"), 0, 0, 0)
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() { assert.EqualValues(t, 1, site.Call()) })
	}
	group.Wait()
}

// A C program that has Go as a library calls it on threads of its own.
func TestAThreadMadeByCCallsDirectlyToo(t *testing.T) {
	site := Direct(probe(t, "on_thread_stack"), 0, 0, 0)
	results := make(chan [2]bool, 1)
	body := purego.NewCallback(func(uintptr) uintptr {
		results <- [2]bool{possible() == Enabled(), site.Call() == 1}
		return 0
	})
	start := Plain(probe(t, "on_new_thread"), body, 0, 0)
	require.Zero(t, start.Call())
	assert.Equal(t, [2]bool{true, true}, <-results)
}

var counter int64

// atDepth makes the stack grow, so that the collector has one to shrink.
func atDepth(depth int, site *Site) int32 {
	var frame [64]int32
	frame[depth%len(frame)] = 1
	if depth == 0 {
		return site.Call()
	}
	return atDepth(depth-1, site) * frame[depth%len(frame)]
}

func TestCallsSurviveSignalsCollectionsAndProfiles(t *testing.T) {
	const callers, calls = 6, 4000
	count := probe(t, "count")
	if pprof.StartCPUProfile(io.Discard) == nil {
		defer pprof.StopCPUProfile()
	}
	if trace.Start(io.Discard) == nil {
		defer trace.Stop()
	}
	counter = 0
	var group sync.WaitGroup
	for i := range callers {
		site := []func(fn, a, b, c uintptr) Site{Direct, Direct, Plain}[i%3](count, uintptr(unsafe.Pointer(&counter)), 0, 0)
		group.Go(func() {
			for call := range calls {
				if !assert.EqualValues(t, -7, atDepth(call%200, &site)) {
					return
				}
				if call%500 == 0 {
					runtime.GC()
					runtime.Stack(make([]byte, 1<<10), true)
				}
			}
		})
	}
	group.Wait()
	assert.EqualValues(t, callers*calls, counter)
}

// A recovered fault would leave the driver's locks held.
func TestFaultInCEndsTheProcess(t *testing.T) {
	site := Direct(probe(t, "fault"), 0, 0, 0)
	if os.Getenv("CCALL_FAULT") != "" {
		defer func() { _ = recover() }()
		debug.SetPanicOnFault(true)
		site.Call()
		return
	}
	// Under an emulator, EMULATOR names it.
	command := append(strings.Fields(os.Getenv("EMULATOR")), os.Args[0], "-test.run=^"+t.Name()+"$")
	child := exec.CommandContext(t.Context(), command[0], command[1:]...)
	child.Env = append(os.Environ(), "CCALL_FAULT=1", "TMPDIR="+t.TempDir())
	out, err := child.CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(out), "SIGSEGV")
	assert.Contains(t, string(out), t.Name(), "the report names the caller")
}

func BenchmarkCall(b *testing.B) {
	mix := probe(b, "mix")
	for name, way := range ways {
		b.Run(name, func(b *testing.B) {
			site := way(mix, 0, 0, 0)
			for b.Loop() {
				site.Call()
			}
		})
	}
}
