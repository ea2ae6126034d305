// Package leakcheck fails tests that leave goroutines, descriptors or verbs
// objects behind.
package leakcheck

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/rsock-go/rnet/internal/leaf/census"
)

// settleTime covers what is released in the background: connections are torn
// down after Close returns, for up to 30 s, and an unused device lingers.
const settleTime = time.Minute

// Main runs a package's tests, checks that the process is back where it began,
// and exits.
func Main(m *testing.M, ignore ...goleak.Option) {
	before := Take(ignore...)
	code := m.Run()
	if code == 0 {
		if err := before.Restored(); err != nil {
			fmt.Fprintln(os.Stderr, "leak:", err)
			code = 1
		}
	}
	os.Exit(code)
}

// Check makes a test, which must not run in parallel, end where it began.
func Check(t testing.TB) {
	t.Helper()
	before := Take()
	t.Cleanup(func() {
		if err := before.Restored(); err != nil {
			t.Error("leak:", err)
		}
	})
}

// A Snapshot is what the process held at one moment.
type Snapshot struct {
	resources  map[string]int64
	goroutines []goleak.Option
}

// Take returns what the process holds now.
func Take(ignore ...goleak.Option) Snapshot {
	return Snapshot{resources(), append(ignore, goleak.IgnoreCurrent())}
}

// Restored waits until the process holds no more than it did, or says what is
// left over.
func (s Snapshot) Restored() error {
	for deadline := time.Now().Add(settleTime); ; time.Sleep(10 * time.Millisecond) {
		err := excess(s.resources, resources())
		if err == nil {
			err = goleak.Find(s.goroutines...)
		}
		if err == nil || time.Now().After(deadline) {
			return err
		}
		runtime.GC() // the pipes that io.Copy splices through wait in a sync.Pool
	}
}

func excess(before, after map[string]int64) error {
	var errs []error
	for kind, n := range after {
		if n > before[kind] {
			errs = append(errs, fmt.Errorf("%s: %d open, %d before", kind, n, before[kind]))
		}
	}
	return errors.Join(errs...)
}

// resources counts the verbs objects by kind, and the open descriptors by what they refer to.
func resources() map[string]int64 {
	startRuntimePoller()
	counts := census.Open()
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		target, err := os.Readlink("/proc/self/fd/" + entry.Name())
		// The runtime and the C libraries keep kernel control files for good.
		if err != nil || strings.HasPrefix(target, "/proc/") || strings.HasPrefix(target, "/sys/") {
			continue
		}
		if target != verbsEvents {
			target, _, _ = strings.Cut(target, ":[")
		}
		counts["descriptor "+target]++
	}
	discountKeptContexts(counts)
	return counts
}

const verbsEvents = "anon_inode:[infinibandevent]"

// discountKeptContexts leaves out the one context that librdmacm keeps for each
// device it has met: a device node and an event file.
func discountKeptContexts(counts map[string]int64) {
	for kind := range counts {
		if strings.HasPrefix(kind, "descriptor /dev/infiniband/uverbs") {
			counts[kind]--
			counts["descriptor "+verbsEvents] = max(0, counts["descriptor "+verbsEvents]-1)
		}
	}
}

// startRuntimePoller makes the runtime open its own descriptors before the
// first count.
func startRuntimePoller() {
	if r, w, err := os.Pipe(); err == nil {
		_, _ = r.Close(), w.Close()
	}
}
