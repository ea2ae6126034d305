package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/cmd/rnet/internal/perf"
	"github.com/rsock-go/rnet/cmd/rnet/internal/text"
	"github.com/rsock-go/rnet/internal/leaf/settings"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

const maxPerfConns = 4096

// A wait is how blocked calls pass the time, at both ends.
type wait string

const adaptive wait = "adaptive"

var waits = map[wait]struct {
	side perf.Side
	spin time.Duration
}{"poll": {perf.SidePoll, 10 * time.Millisecond}, "sleep": {perf.SideSleep, -1}}

type perfFlags struct {
	opts   *endpoint.Options
	server perf.Server
	trial  perf.Trial
	modes  []perf.Mode
	sizes  []int
	waits  []wait
	tcp    bool
}

var perfCommand = command{
	name: "perf", summary: "measure latency, throughput and message rate",
	help: `Usage: rnet perf -listen [flags] ADDRESS
       rnet perf [flags] ADDRESS...

Measures every combination of -mode, -size and -wait. With several addresses it
sends to all of them at once. Results go to standard output, and progress to
standard error.

  rnet perf -listen 127.0.0.1:7471
  rnet perf 127.0.0.1:7471 -tcp
  rnet perf 127.0.0.1:7471 -mode latency -wait poll,sleep
  rnet perf 127.0.0.1:7471 -size 64..1M -time 1s -check`,
	define: func(flags *flag.FlagSet) action {
		p := &perfFlags{opts: pathFlags(flags)}
		transportsFlag(flags, p.opts)
		allowFlag(flags, p.opts)
		listen := flags.Bool("listen", false, "be the server")
		define(flags, &p.server.MaxConns, "max-conns", fmt.Sprint(perf.DefaultMaxConns), "server: serve at most this `number` of connections", count(1, maxPerfConns))
		define(flags, &p.server.MaxDuration, "max-time", perf.DefaultMaxDuration.String(), "server: refuse a -time over this `duration`", duration(time.Millisecond))
		define(flags, &p.modes, "mode", "throughput", "a `list` of throughput, latency and rate", settings.Words(settings.OneOf(perf.Throughput, perf.Latency, perf.Rate)))
		define(flags, &p.sizes, "size", "", "a `list` of message sizes up to 4M; 64..1M doubles (default 128K for throughput, else 64)", parseSizes)
		define(flags, &p.waits, "wait", "adaptive", "how both ends wait: a `list` of adaptive, poll and sleep", settings.Words(settings.OneOf(adaptive, "poll", "sleep")))
		define(flags, &p.trial.Parallel, "parallel", "1", "open this `number` of connections to each server", count(1, maxPerfConns))
		define(flags, &p.trial.Duration, "time", "5s", "the `duration` of each measurement", duration(time.Millisecond))
		define(flags, &p.trial.Interval, "interval", "1s", "the `duration` between progress lines; 0 for none", duration(0))
		flags.BoolVar(&p.trial.Reverse, "reverse", false, "have the server send, for throughput and rate")
		flags.BoolVar(&p.trial.Check, "check", false, "verify every byte")
		flags.BoolVar(&p.tcp, "tcp", false, "repeat each measurement on kernel TCP")

		return func(inv *invocation, args []string) error {
			misplaced := []string{"max-conns", "max-time", "allow"}
			act, most, role := p.measure, maxPerfConns, "the server"
			if *listen {
				misplaced = []string{"mode", "size", "wait", "parallel", "time", "interval", "reverse", "check", "tcp"}
				act, most, role = p.serve, 1, "the client"
			}
			addrs, err := parseAddresses(args, 1, most)
			flags.Visit(func(f *flag.Flag) {
				if slices.Contains(misplaced, f.Name) {
					err = usagef("-%s is for %s", f.Name, role)
				}
			})
			if err != nil {
				return err
			}
			p.opts.Log = inv.log
			return inv.orInterrupted(act(inv, addrs))
		}
	},
}

func parseSizes(s string) ([]int, error) {
	ranges, err := settings.List(func(item string) (sizes []int, err error) {
		from, to, isRange := strings.Cut(item, "..")
		if !isRange {
			to = from
		}
		first, errFirst := size(perf.MaxSize)(from)
		last, errLast := size(perf.MaxSize)(to)
		if err := cmp.Or(errFirst, errLast); err != nil {
			return nil, err
		} else if first > last {
			return nil, errors.New("a range must go upwards")
		}
		for n := first; n < last; n *= 2 {
			sizes = append(sizes, n)
		}
		return append(sizes, last), nil
	})(s)
	return slices.Concat(ranges...), err
}

func (p *perfFlags) serve(inv *invocation, addrs []endpoint.Address) error {
	at := addrs[0]
	ln, err := p.opts.Listen(inv.stop, at)
	if err != nil {
		return err
	}
	inv.announce(at.Network, ln)
	p.server.Log, p.server.Sides = inv.log, map[perf.Side]func() (net.Listener, error){}
	for _, w := range waits {
		opts := *p.opts
		opts.SpinTime = w.spin
		p.server.Sides[w.side] = func() (net.Listener, error) { return opts.Listen(inv.stop, at.WithPort(0)) }
	}
	return p.server.Serve(inv.stop, ln)
}

// A variant is one way to reach the servers.
type variant struct {
	wait    wait
	targets []perf.Target
}

func (p *perfFlags) variants(inv *invocation, addrs []endpoint.Address) (variants []variant, err error) {
	for _, name := range p.waits {
		v := variant{wait: name}
		for _, addr := range addrs {
			target := perf.TargetAt(addr, *p.opts)
			if w, special := waits[name]; special {
				port, err := target.SidePort(inv.stop, w.side)
				if err != nil {
					return nil, err
				}
				opts := *p.opts
				opts.SpinTime = w.spin
				target.Dial = perf.TargetAt(addr.WithPort(port), opts).Dial
			}
			v.targets = append(v.targets, target)
		}
		variants = append(variants, v)
	}
	if p.tcp {
		var v variant
		opts := *p.opts
		opts.Transports = []rnet.Transport{rnet.TCP}
		for _, addr := range addrs {
			v.targets = append(v.targets, perf.TargetAt(addr, opts))
		}
		variants = append(variants, v)
	}
	return variants, nil
}

type perfRow struct {
	Wait wait `json:"wait,omitempty"`
	perf.Result
}

func (p *perfFlags) measure(inv *invocation, addrs []endpoint.Address) (err error) {
	switch {
	case len(addrs)*p.trial.Parallel > maxPerfConns:
		return usagef("more than %d connections in all", maxPerfConns)
	case p.tcp && slices.ContainsFunc(addrs, func(a endpoint.Address) bool { return !a.Negotiates() }):
		return usagef("-tcp needs plain host:port addresses; choose the other transport with -transports")
	case p.trial.Reverse && slices.Contains(p.modes, perf.Latency):
		return usagef("-reverse does not apply to latency")
	}
	variants, err := p.variants(inv, addrs)
	if err != nil {
		return err
	}
	rows := []perfRow{}
	if inv.json { // what was measured is worth having after a failure too
		defer func() { err = cmp.Or(err, printJSON(map[string][]perfRow{"results": rows})) }()
	}
	trial := p.trial
	trial.Progress = inv.showProgress
	for _, trial.Mode = range p.modes {
		sizes := p.sizes
		if sizes == nil && trial.Mode == perf.Throughput {
			sizes = []int{128 << 10}
		} else if sizes == nil {
			sizes = []int{64}
		}
		for _, trial.Size = range sizes {
			for _, v := range variants {
				trial.Targets = v.targets
				result, err := trial.Run(inv.stop)
				if err != nil {
					return err
				}
				if result.Fallback != "" && len(rows) == 0 {
					inv.log.Warn("measured kernel TCP", "because", result.Fallback)
				}
				row := perfRow{v.wait, result}
				if result.Transport == "tcp" {
					row.Wait = ""
				}
				if rows = append(rows, row); !inv.json {
					row.print(&inv.out)
				}
			}
		}
	}
	return nil
}

func (inv *invocation) showProgress(p perf.Progress) {
	if inv.json {
		inv.log.Info("progress", "seconds", p.Elapsed.Seconds(), "bitsPerSecond", p.BitsPerSecond, "messagesPerSecond", p.MessagesPerSecond)
		return
	}
	fmt.Fprintf(os.Stderr, "  %6.1fs %12s %12s\n", p.Elapsed.Seconds(), text.Rate(p.BitsPerSecond, "bit"), text.Rate(p.MessagesPerSecond, "msg"))
}

func (r perfRow) print(w io.Writer) {
	var notes string
	if r.CPU > 0 {
		notes += fmt.Sprintf("  client CPU %3.0f%%", r.CPU*100)
	}
	if r.TCPBytes > 0 && r.Transport != "tcp" {
		notes += fmt.Sprintf("  %.3g%% on kernel TCP", min(100*float64(r.TCPBytes)/float64(r.Bytes), 100))
	}
	if r.Checked {
		notes += "  data ok"
	}
	fmt.Fprintf(w, "%-10s %-4s %-8s %7s x%-3d %s%s\n", r.Mode, r.Path(), r.Wait, units.ExactBytes(r.Size), r.Connections, r.Summary(), notes)
	for _, s := range r.Servers {
		fmt.Fprintf(w, "  %-35s %s  %s\n", s.Server, s.Summary(), s.Path())
	}
}
