package moves

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rsock-go/rnet/internal/leaf/race"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/seeded"
)

var (
	seedCount = flag.Int("seeds", 0, "how many seeds to run (default 2000, or 400 with -race or -short)")
	firstSeed = flag.Uint64("first", 1, "the first seed")
	onlySeed  = flag.Uint64("seed", 0, "run this seed alone")
)

const (
	// maxFailures stops a run whose every seed would say the same.
	maxFailures = 8
	// fewSeeds are enough to reach everything that coverage counts.
	fewSeeds = 400
)

func TestMain(m *testing.M) {
	_ = os.Setenv("GODEBUG", "tracebacklabels=1,"+os.Getenv("GODEBUG"))
	leakcheck.Main(m)
}

func TestSeeds(t *testing.T) {
	first, count := *firstSeed, *seedCount
	switch {
	case *onlySeed != 0:
		first, count = *onlySeed, 1
	case count > 0:
	case race.Enabled || testing.Short():
		count = fewSeeds
	default:
		count = 2000
	}
	var next, failures atomic.Uint64
	var workers sync.WaitGroup
	reached := coverage{counts: map[string]uint64{}}
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for i := next.Add(1); i <= uint64(count) && failures.Load() < maxFailures; i = next.Add(1) {
				if !simulate(t, first+i-1, &reached) {
					failures.Add(1)
				}
			}
		})
	}
	workers.Wait()
	t.Logf("%d seeds from %d: %v; longest pause %v, and %v after a failure that was heard of",
		count, first, reached.counts, reached.pause, reached.heardPause)
	if count >= fewSeeds && !t.Failed() {
		for what, n := range reached.counts {
			assert.NotZero(t, n, "no scenario reached: %s", what)
		}
	}
}

// simulate plays a seed as a subtest, and reports whether it passed.
func simulate(t *testing.T, seed uint64, reached *coverage) bool {
	s := newScenario(seed)
	return seeded.Play(t, fmt.Sprint("seed=", seed), fmt.Sprint("./internal/test/moves -seed ", seed), s,
		func(t *testing.T) { reached.add(play(t, s)) })
}

// coverage shows that the scenarios reach the states that they are meant to.
type coverage struct {
	mu                sync.Mutex
	counts            map[string]uint64
	pause, heardPause time.Duration
}

func (c *coverage) add(w *world) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, h := range w.hosts {
		for cause, n := range h.group.Moves() {
			c.counts["moves: "+cause] += n
		}
		for _, d := range h.stack.Stats() {
			c.counts["credit stalls"] += d.CreditStalls
			c.counts["window stalls"] += d.WindowStalls
			c.counts["buffer stalls"] += d.BufferStalls
		}
	}
	for _, t := range w.talks {
		whole, moved := t.mustBeWhole(), false
		for _, e := range t.ends {
			moved = moved || e.conn.Stats().Moves > 0
			if limit := e.peer.pauseLimit(); limit == heardPause {
				c.heardPause = max(c.heardPause, e.longestPause)
			} else if limit > 0 {
				c.pause = max(c.pause, e.longestPause)
			}
		}
		for what, happened := range map[string]bool{
			"whole after a move":    whole && moved,
			"whole with no anchor":  whole && w.anchorEnds(),
			"heard of a failure":    moved && min(t.ends[0].pauseLimit(), t.ends[1].pauseLimit()) == heardPause,
			"whole after Detach":    whole && t.ends[0].detached,
			"whole after a refusal": whole && t.ends[0].refusals > 0,
			"paths replaced":        t.replaced.Load(),
			"EOF after an exit":     t.ends[0].sawEOF && w.hosts[1].exited.Load(),
			"broken":                errors.Is(t.ends[0].readErr, syscall.ECONNRESET),
			"both carriers stopped": w.anchorEnds() && t.pathHarmed(),
		} {
			if c.counts[what] += 0; happened {
				c.counts[what]++
			}
		}
	}
}
