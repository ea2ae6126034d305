//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"runtime"
	"runtime/metrics"
	"time"
)

const (
	// waitsPerClock spares most waits a reading of the clock.
	waitsPerClock = 4
	// reviewPeriod is within the 10 ms after which the runtime takes the processor
	// from a goroutine that has not yielded, and then watches it closely for a while.
	reviewPeriod = 6 * time.Millisecond
	// briskWait is the longest mean time from wait to wait at which blocking pays.
	briskWait = 3 * time.Millisecond
	// crowdedPause is how long waits park once blocking has been in another's way.
	crowdedPause = 100 * time.Millisecond
)

// A pace decides whether a CQ's waits block their thread. They do while they come
// briskly, and the rest of the program has a processor to spare.
type pace struct {
	brisk bool
	// waits counts from reviewed.
	waits               int
	reviewed, notBefore time.Time
}

func (p *pace) favorsBlocking() bool {
	if p.waits++; p.waits%waitsPerClock == 0 {
		if elapsed := time.Since(p.reviewed); elapsed >= reviewPeriod {
			p.review(elapsed)
		}
	}
	return p.brisk
}

func (p *pace) review(elapsed time.Duration) {
	wasBlocking := p.brisk
	p.reviewed = time.Now()
	p.brisk = elapsed < time.Duration(p.waits)*briskWait && !p.reviewed.Before(p.notBefore)
	p.waits = 0
	if !p.brisk {
		return
	}
	// After a park, a processor that only looks for work counts as running.
	switch load := readLoad(); {
	case load.processors == 1, wasBlocking && (load.runnable > 0 || load.running >= load.processors):
		p.backOff()
	case load.runnable > 0:
		p.brisk = false
	case wasBlocking:
		runtime.Gosched()
	}
}

func (p *pace) backOff() { p.brisk, p.notBefore = false, p.reviewed.Add(crowdedPause) }

type schedulerLoad struct{ processors, running, runnable uint64 }

// readLoad is a variable for the tests.
var readLoad = func() schedulerLoad {
	samples := []metrics.Sample{
		{Name: "/sched/gomaxprocs:threads"},
		{Name: "/sched/goroutines/running:goroutines"},
		{Name: "/sched/goroutines/runnable:goroutines"},
	}
	metrics.Read(samples)
	for _, sample := range samples {
		if sample.Value.Kind() != metrics.KindUint64 {
			return schedulerLoad{processors: 1}
		}
	}
	return schedulerLoad{samples[0].Value.Uint64(), samples[1].Value.Uint64(), samples[2].Value.Uint64()}
}
