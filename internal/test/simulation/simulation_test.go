package simulation

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/seeded"
	"github.com/rsock-go/rnet/rsock"
)

var (
	seedCount = flag.Int("seeds", 0, "how many seeds to run (default 2000, or 250 with -race or -short)")
	firstSeed = flag.Uint64("first", 1, "the first seed")
	onlySeed  = flag.Uint64("seed", 0, "run this seed alone")
)

// maxFailures stops a run whose every seed would say the same.
const maxFailures = 5

func TestMain(m *testing.M) {
	_ = os.Setenv("GODEBUG", "tracebacklabels=1,"+os.Getenv("GODEBUG"))
	leakcheck.Main(m)
}

// simulate plays a scenario as a subtest. It returns nil if that failed, or if
// -run left it out.
func simulate(t *testing.T, name, again string, s *scenario) (played *world) {
	passed := seeded.Play(t, name, "./internal/test/simulation "+again, s, func(t *testing.T) { played = play(t, s) })
	if !passed {
		return nil
	}
	return played
}

func TestSeeds(t *testing.T) {
	first, count := *firstSeed, *seedCount
	switch {
	case *onlySeed != 0:
		first, count = *onlySeed, 1
	case count > 0:
	case race.Enabled || testing.Short():
		count = 250
	default:
		count = 2000
	}
	var next, failures atomic.Uint64
	var workers sync.WaitGroup
	reached := coverage{counts: map[string]uint64{}}
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for i := next.Add(1); i <= uint64(count) && failures.Load() < maxFailures; i = next.Add(1) {
				seed := first + i - 1
				if w := simulate(t, fmt.Sprint("seed=", seed), fmt.Sprint("-run Seeds -seed ", seed), newScenario(seed)); w != nil {
					reached.add(w)
				} else if t.Failed() {
					failures.Add(1)
				}
			}
		})
	}
	workers.Wait()
	t.Logf("%d seeds from %d: %v", count, first, reached.counts)
	if count >= 2000 && !t.Failed() {
		delete(reached.counts, "RNRs") // too few to count on
		for what, n := range reached.counts {
			assert.NotZero(t, n, "no scenario reached: %s", what)
		}
	}
}

// coverage shows that the scenarios reach the states that they are meant to.
type coverage struct {
	mu     sync.Mutex
	counts map[string]uint64
}

func (c *coverage) add(w *world) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, h := range w.hosts {
		c.counts["RNRs"] += uint64(h.Counters().RNRs)
		for _, d := range h.stack.Stats() {
			c.counts["bytes"] += d.BytesReceived
			c.counts["credit stalls"] += d.CreditStalls
			c.counts["window stalls"] += d.WindowStalls
			c.counts["buffer stalls"] += d.BufferStalls
			c.counts["bytes spilled"] += d.BytesSpilled
			c.counts["probes"] += d.Probes
		}
	}
	for _, t := range w.talks[:len(w.scenario.talks)] {
		for what, happened := range map[string]bool{
			"dials cancelled":    errors.Is(t.dialErr, context.DeadlineExceeded),
			"dials over a limit": t.dialErr != nil && outOfResources(t.dialErr),
			"broken by a fault":  t.dialErr == nil && t.harmed() && t.ends[0].writeErr != nil,
			"whole beside one":   t.dialErr == nil && !t.harmed() && !t.plan.cut() && len(t.faults) > 0,
			"whole":              t.dialErr == nil && !t.harmed() && !t.plan.cut(),
		} {
			if c.counts[what] += 0; happened {
				c.counts[what]++
			}
		}
	}
}

// TestEveryCallFails fails a host's first verbs call, then in a new world its
// second, and so on until a run ends without reaching the call.
func TestEveryCallFails(t *testing.T) {
	fabrics := map[string]ibvtest.Config{"srq": {}, "nosrq": {NoSRQ: true}, "iwarp": {IWARP: true}, "noinline": {MaxInline: -1}}
	delays := []time.Duration{100 * time.Microsecond, 0}
	if race.Enabled || testing.Short() {
		delays = delays[:1]
	}
	for kind, fabric := range fabrics {
		for _, fabric.MaxDelay = range delays {
			for victim, role := range []string{"dialer", "acceptor"} {
				call := 1
				for ; ; call++ {
					name := fmt.Sprintf("%s,%v,%s,call=%d", kind, fabric.MaxDelay, role, call)
					w := simulate(t, name, fmt.Sprintf("-run 'EveryCall/^%s$'", name), failingCall(fabric, victim, call))
					if w != nil && w.hosts[victim].calls < int64(call) || call == maxCalls {
						break
					}
				}
				t.Logf("%s, delay %v, %s: %d calls", kind, fabric.MaxDelay, role, call-1)
				if t.Failed() {
					return
				}
			}
		}
	}
}

// maxCalls ends the search where -run leaves most calls out.
const maxCalls = 1000

// failingCall has hosts 0 and 1 talk, while the one that is not the victim also
// talks to host 2.
func failingCall(fabric ibvtest.Config, victim, call int) *scenario {
	fabric.Seed = 1
	s := &scenario{fabric: fabric, faults: []fault{{kind: failedCall, host: victim, call: call}}}
	for i := range s.hosts {
		s.hosts[i] = hostPlan{
			rsock.StackConfig{SegmentSize: 2048},
			rsock.Config{ReadBuffer: 16 << 10, SpinTime: -1, KeepAlive: -1},
		}
	}
	for i, hosts := range [][2]int{{0, 1}, {0, 1}, {1 - victim, 2}} {
		plan := talkPlan{pattern: []pattern{halfClose, exchange}[i%2], rounds: 1}
		for j, host := range hosts {
			plan.ends[j] = endPlan{host: host, seed: uint64(2*i + j), size: 20000, maxWrite: 12000, maxRead: 20000, loans: i == 1}
		}
		s.talks = append(s.talks, plan)
	}
	return s
}
