package work

import (
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/rsock-go/rnet/bench/internal/stats"
	"github.com/rsock-go/rnet/internal/leaf/histogram"
	"github.com/rsock-go/rnet/internal/leaf/usage"
)

var epoch = time.Now()

// now reads only the monotonic clock.
func now() time.Duration { return time.Since(epoch) }

// clockCost is the median distance between two consecutive readings.
var clockCost = sync.OnceValue(func() time.Duration {
	gaps := make([]time.Duration, 1001)
	for i := range gaps {
		start := now()
		gaps[i] = now() - start
	}
	slices.Sort(gaps)
	return gaps[len(gaps)/2]
})

const allocations stats.Unit = "allocs/op"

// clockShare keeps a batch's two readings to 1% of its time.
const clockShare = 200

// A worker is one goroutine's work.
type worker struct {
	op func() error
	// confirm waits until the receiver has everything written so far. It is nil
	// when op itself waits for an answer, and only then is op's time a latency.
	confirm func() error

	untimed int // the mean number of operations between two timed ones
	ops     int64
	latency histogram.Of[uint32]
}

// run works in batches, and reads the clock only around the last operation of
// each. Batches vary in length, or they could beat against something periodic
// in the contender and always or never time it.
func (w *worker) run(until time.Duration) error {
	cost := clockCost()
	for done := false; !done; {
		batch := rand.IntN(2*w.untimed + 1)
		for range batch {
			if err := w.op(); err != nil {
				return err
			}
		}
		start := now()
		if err := w.op(); err != nil {
			return err
		}
		end := now()
		w.latency.Add(end - start - cost)
		w.ops += int64(batch) + 1
		done = end >= until
	}
	if w.confirm != nil {
		return w.confirm()
	}
	return nil
}

// warmUp also fixes the length of the batches, so that an operation's chance of
// being timed does not depend on how the measurement goes.
func (w *worker) warmUp(d time.Duration) error {
	start := now()
	if err := w.run(start + d); err != nil {
		return err
	}
	perOp := max((now()-start)/time.Duration(w.ops), 1)
	// These operations each paid for two readings.
	perOp = max(perOp-2*clockCost(), perOp/4, 1)
	w.untimed, w.ops, w.latency = int(clockShare*clockCost()/perOp), 0, histogram.Of[uint32]{}
	return nil
}

// measure runs the workers at once. Each operation moves size bytes, and 0 means
// that bytes are not the point.
func (c *Client) measure(size int, workers ...*worker) (stats.Figures, error) {
	if err := inParallel(len(workers), func(i int) error { return workers[i].warmUp(c.Time / 5) }); err != nil {
		return nil, err
	}
	before, err := c.spent()
	if err != nil {
		return nil, err
	}
	start := now()
	if err := inParallel(len(workers), func(i int) error { return workers[i].run(start + c.Time) }); err != nil {
		return nil, err
	}
	elapsed := now() - start
	after, err := c.spent()
	if err != nil {
		return nil, err
	}

	var ops float64
	var latency histogram.Of[uint32]
	for _, w := range workers {
		ops += float64(w.ops)
		latency.Merge(&w.latency)
	}
	var f stats.Figures
	f.Add(stats.TimePerOp, float64(elapsed)/ops)
	f.Add(stats.Rate, ops/elapsed.Seconds())
	if workers[0].confirm != nil {
		f.Add(stats.Throughput, ops*float64(size)/elapsed.Seconds())
	} else {
		addPercentiles(&f, &latency)
	}
	addCosts(&f, before, after, ops, size)
	return f, nil
}

// measureAnswered adds the throughput of operations that each wait for an answer.
func (c *Client) measureAnswered(size int, workers ...*worker) (stats.Figures, error) {
	f, err := c.measure(size, workers...)
	rate, _ := f.Get(stats.Rate)
	f.Add(stats.Throughput, rate*float64(size))
	return f, err
}

func addPercentiles(f *stats.Figures, latency *histogram.Of[uint32]) {
	for _, p := range []stats.Figure{{Unit: stats.P50, Value: 0.5}, {Unit: stats.P99, Value: 0.99}, {Unit: stats.P999, Value: 0.999}} {
		if latency.Resolves(p.Value) {
			f.Add(p.Unit, float64(latency.Quantile(p.Value)))
		}
	}
}

func addCosts(f *stats.Figures, before, after usage.Spent, ops float64, size int) {
	cpu := float64(after.CPU-before.CPU) / ops
	f.Add("cpu-ns/op", cpu)
	if size > 0 {
		f.Add("cpu-ns/B", cpu/float64(size))
	}
	// Rounding hides the few allocations of the control channel.
	f.Add(allocations, math.Round(float64(after.Allocations-before.Allocations)/ops*10)/10)
}
