package main

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rsock-go/rnet/internal/leaf/usage"
)

const (
	minSamples = 8
	mib        = 1 << 20
)

// A sample is what one process holds while no operation is under way.
type sample struct {
	usage.Held
	CPU time.Duration // since the process started
}

func (s sample) String() string {
	return fmt.Sprintf("heap %.1f MiB, RSS %.1f MiB, %d goroutines, %d descriptors",
		float64(s.Heap)/mib, float64(s.Resident)/mib, s.Goroutines, s.Descriptors)
}

func takeSample() (sample, error) {
	held, err := usage.ReadHeld()
	return sample{held, usage.CPU()}, err
}

// A gauge's slack covers connections that are still being torn down, and
// buffers that a rare burst adds to a pool.
var gauges = []struct {
	name  string
	slack int64
	of    func(sample) int64
}{
	{"heap bytes", 1 * mib, func(s sample) int64 { return s.Heap }},
	{"resident bytes", 8 * mib, func(s sample) int64 { return s.Resident }},
	{"goroutines", 8, func(s sample) int64 { return s.Goroutines }},
	{"descriptors", 8, func(s sample) int64 { return s.Descriptors }},
}

// checkFlat compares the last quarter of at least minSamples with the second.
func checkFlat(end string, samples []sample) (err error) {
	quarter := len(samples) / 4
	for _, g := range gauges {
		early, late := median(samples[quarter:2*quarter], g.of), median(samples[len(samples)-quarter:], g.of)
		if late > early+g.slack {
			err = errors.Join(err, fmt.Errorf("the %s's %s grew from %d to %d, by more than %d", end, g.name, early, late, g.slack))
		}
	}
	return err
}

func median(samples []sample, of func(sample) int64) int64 {
	values := make([]int64, len(samples))
	for i, s := range samples {
		values[i] = of(s)
	}
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
