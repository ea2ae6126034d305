package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/rsock-go/rnet/bench/internal/report"
	"github.com/rsock-go/rnet/bench/internal/trial"
	"github.com/rsock-go/rnet/bench/internal/work"
)

// compare prints each workload as soon as its rounds are done.
func compare(o options, out io.Writer) (err error) {
	table, benchstat := out, io.Discard
	switch o.benchstat {
	case "":
	case "-":
		table, benchstat = io.Discard, out
	default:
		file, failure := os.Create(o.benchstat)
		if failure != nil {
			return failure
		}
		defer func() { err = errors.Join(err, file.Close()) }()
		benchstat = file
	}
	for _, dir := range []string{o.profileDir, o.plotDir} {
		if dir != "" {
			if err := os.MkdirAll(dir, 0o755); err != nil {
				return err
			}
		}
	}
	if _, err := io.WriteString(io.MultiWriter(table, benchstat), describe(o)); err != nil {
		return err
	}

	var blocks []report.Block
	var failures []error
	for _, name := range o.workloads {
		w, err := work.Find(name)
		if err != nil {
			return err
		}
		run := trial.Run
		if w.Proxied && o.command == "" {
			if file, err := buildCommand(); err != nil {
				run = func(trial.Spec) trial.Result { return trial.Result{Problem: trial.Problem{Skipped: err.Error()}} }
			} else {
				defer func() { _ = file.Close() }() // it serves the later workloads too
				o.command = pathOf(file)
			}
		}
		block, failure := interleave(o, w, run)
		blocks, failures = append(blocks, block), append(failures, failure)
		if err := errors.Join(report.Table(table, block), report.Benchstat(benchstat, block)); err != nil {
			return err
		}
	}
	if o.plotDir != "" {
		failures = append(failures, report.Plot(o.plotDir, blocks))
	}
	return errors.Join(failures...)
}

// An entry is one contender's progress through the rounds of a workload.
type entry struct {
	report.Row
	spec    trial.Spec
	chosen  map[string]int
	dropped bool // skipped or failed, so it runs no more rounds
}

// interleave gives every contender one trial in each round, and starts each
// round with the next one, so that drift in the machine hits all alike.
func interleave(o options, w work.Workload, run func(trial.Spec) trial.Result) (report.Block, error) {
	entries := make([]entry, len(o.contenders))
	for i, name := range o.contenders {
		entries[i] = entry{Row: report.Row{Contender: name}, spec: o.spec(w.Name, name), chosen: map[string]int{}}
	}
	var failures []error
	for round := range o.rounds {
		for turn := range entries {
			e := &entries[(round+turn)%len(entries)]
			if e.dropped {
				continue
			}
			if o.profileDir != "" {
				e.spec.Profile = filepath.Join(o.profileDir, fmt.Sprintf("%s.%s.%d", w.Name, e.Contender, round+1))
			}
			result := run(e.spec)
			e.record(result, round)
			if result.Failed != "" {
				failures = append(failures, fmt.Errorf("%s failed on %s", w.Name, e.Contender))
			}
		}
	}
	block := report.Block{Workload: w.Name, Headline: w.Headline, Size: w.Size}
	for _, e := range entries {
		block.Rows = append(block.Rows, e.Row)
	}
	return block, errors.Join(failures...)
}

func (e *entry) record(result trial.Result, round int) {
	switch {
	case result.Skipped != "":
		e.dropped, e.Note = true, "not run: "+result.Skipped
	case result.Failed != "":
		// The rounds that happened to pass would flatter it.
		e.dropped, e.Rounds, e.Note = true, nil, fmt.Sprintf("FAILED in round %d: %s", round+1, result.Failed)
	default:
		e.Rounds = append(e.Rounds, result.Figures)
		e.spec.ToolCount = result.ToolCount
		for transport, n := range result.Chosen {
			e.chosen[transport] += n
		}
		var counts []string
		for _, transport := range slices.Sorted(maps.Keys(e.chosen)) {
			counts = append(counts, fmt.Sprintf("%d on %s", e.chosen[transport], transport))
		}
		if counts != nil {
			e.Note = "connections: " + strings.Join(counts, ", ")
		}
	}
}

func (o options) spec(workload, contender string) trial.Spec {
	spec := trial.Spec{Workload: workload, Contender: contender, IP: o.ip(), Time: o.time, Timeout: o.timeout, Command: o.command}
	if o.peer.IsValid() {
		spec.Daemon = o.peer.String()
	}
	return spec
}

// describe names the machine and the method, as benchstat's configuration lines.
func describe(o options) string {
	cpu := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo")
	for line := range strings.Lines(string(info)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			cpu = strings.TrimSpace(value)
		}
	}
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	text := fmt.Sprintf("cpu: %s, %d cores\nsystem: Linux %s, %s\nrounds: %d of %v\n",
		cpu, runtime.NumCPU(), strings.TrimSpace(string(kernel)), runtime.Version(), o.rounds, o.time)
	if o.peer.IsValid() {
		text += "peer: " + o.ip() + "\n"
	}
	return text + "\n"
}
