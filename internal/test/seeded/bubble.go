// Package seeded has what the seeded simulations share.
package seeded

import (
	"context"
	"fmt"
	"runtime/debug"
	"runtime/pprof"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rsock-go/rnet/internal/test/testbed"
)

// Play runs a scenario as a subtest in a bubble, and reports whether it passed.
// again is the arguments of go test that repeat it.
func Play(t *testing.T, name, again string, scenario fmt.Stringer, play func(*testing.T)) bool {
	return t.Run(name, func(t *testing.T) {
		// A deadlock on a mutex, or a busy loop, stops the fake clock.
		guard := time.AfterFunc(testbed.Patience, func() {
			debug.SetTraceback("all")
			panic(fmt.Sprintf("%s stopped the fake clock\n%v", t.Name(), scenario))
		})
		defer guard.Stop()
		defer func() {
			if left := recover(); left != nil {
				t.Error(left)
			}
			if t.Failed() {
				t.Logf("scenario:\n%v\nto run it again: go test %s -count 200 -failfast", scenario, again)
			}
		}()
		// The label names the seed in the trace of a panic.
		pprof.Do(t.Context(), pprof.Labels("scenario", name), func(context.Context) { synctest.Test(t, play) })
	})
}
