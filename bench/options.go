package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/rsock-go/rnet/bench/internal/contender"
	"github.com/rsock-go/rnet/bench/internal/work"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

type options struct {
	workloads, contenders          []string
	rounds                         int
	time, timeout                  time.Duration
	addr                           netip.Addr
	serve, peer                    netip.AddrPort
	benchstat, profileDir, plotDir string
	command                        string
}

func parseOptions(args []string, usage io.Writer) (o options, err error) {
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(usage)
	workloads := flags.String("work", "", "`list` of workloads and groups: basic, targets, everyday, scale, all, fleet, sweep, engine, lending\n(default basic; sweep with -plot; all,sweep,lending with -serve)")
	contenders := flags.String("net", "", "`list` of contenders and groups: host, device, all; the first is the baseline\n(default tcp,shm; tcp,rdma with -addr or -peer)")
	flags.IntVar(&o.rounds, "rounds", 5, "rounds of each workload on each contender")
	flags.DurationVar(&o.time, "time", 500*time.Millisecond, "length of one measurement")
	flags.DurationVar(&o.timeout, "timeout", 5*time.Minute, "longest that one round may take")
	flags.TextVar(&o.addr, "addr", netip.Addr{}, "`IP` on which servers listen (default loopback, or the IP of -serve or -peer)")
	flags.TextVar(&o.serve, "serve", netip.AddrPort{}, "wait on `IP:port` and run servers for another host")
	flags.TextVar(&o.peer, "peer", netip.AddrPort{}, "run the servers on the host that serves at `IP:port`")
	flags.StringVar(&o.benchstat, "benchstat", "", "also write benchstat's format to `file`; - prints it in place of the table")
	flags.StringVar(&o.profileDir, "cpuprofile", "", "write each round's client and server CPU profiles to `dir`")
	flags.StringVar(&o.plotDir, "plot", "", "write latency.svg and throughput.svg to `dir`")
	flags.StringVar(&o.command, "rnet", "", "`path` of the rnet command, for proxy-redis (default: built with the go tool)")
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	if flags.NArg() > 0 {
		return o, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	if err := o.validate(); err != nil {
		return o, err
	}
	usualWork, usualContenders := "basic", "tcp,shm"
	if o.serve.IsValid() {
		usualWork = "all,sweep,lending"
	} else if o.plotDir != "" {
		usualWork = "sweep"
	}
	if o.ip() != "" {
		usualContenders = "tcp,rdma"
	}
	if o.workloads, err = expand(cmp.Or(*workloads, usualWork), work.Groups, work.Find); err != nil {
		return o, err
	}
	o.contenders, err = expand(cmp.Or(*contenders, usualContenders), contender.Groups, contender.Find)
	return o, err
}

func (o options) validate() error {
	switch {
	case o.rounds < 1:
		return errors.New("-rounds must be at least 1")
	case o.time <= 0:
		return errors.New("-time must be positive")
	case o.timeout <= o.time:
		return errors.New("-timeout must be longer than -time")
	case o.serve.IsValid() && o.peer.IsValid():
		return errors.New("-serve and -peer belong on different hosts")
	}
	for _, ip := range []netip.Addr{o.addr, o.serve.Addr(), o.peer.Addr()} {
		if ip.Unmap().IsUnspecified() {
			return fmt.Errorf("%v is a wildcard: name one address", ip)
		}
	}
	return nil
}

// ip is the servers' address, or empty for loopback.
func (o options) ip() string {
	for _, ip := range []netip.Addr{o.addr, o.serve.Addr(), o.peer.Addr()} {
		if ip.IsValid() {
			return ip.String()
		}
	}
	return ""
}

// expand turns a comma list into known names, each once and in order.
func expand[T any](list string, groups map[string][]string, find func(string) (T, error)) (names []string, err error) {
	items, err := settings.Words(func(item string) (string, error) { return strings.ToLower(item), nil })(list)
	if err != nil {
		return nil, err
	}
	for _, item := range items {
		members, isGroup := groups[item]
		if !isGroup {
			members = []string{item}
		}
		for _, name := range members {
			if _, err := find(name); err != nil {
				return nil, err
			}
			if !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names, nil
}
