package main

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"os"
	"strings"
	"time"

	"github.com/rsock-go/rnet/cmd/rnet/internal/conns"
	"github.com/rsock-go/rnet/cmd/rnet/internal/text"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

var connsCommand = command{
	name: "conns", summary: "list this host's rnet connections",
	help: `Usage: rnet conns [flags]

Lists the connections of the programs that use rnet, with the transport of each,
its bytes and queues, and the reason for those on TCP. It shows your own
processes, and to root all of them, those in containers too. A process that does
not answer is named on standard error, and shown with what the kernel knows.

  rnet conns -port 6379
  rnet conns -process nats-server -watch`,
	define: func(flags *flag.FlagSet) action {
		var scanner conns.Scanner
		var interval time.Duration
		var rounds int
		addTo(flags, &scanner.Ports, "port", "show only connections with a port of this `list` at either end", settings.Words(parsePort))
		addTo(flags, &scanner.Processes, "process", "show only the processes of this `list` of ids and names", settings.List(parseProcess))
		define(flags, &scanner.Patience, "timeout", "1s", "wait this `duration` for a process to answer", duration(time.Millisecond))
		watch := flags.Bool("watch", false, "list again and again, with rates")
		define(flags, &interval, "interval", "1s", "with -watch, the `duration` between lists", duration(10*time.Millisecond))
		define(flags, &rounds, "count", "", "with -watch, stop after this `number` of lists", count(1, math.MaxInt32))

		return func(inv *invocation, args []string) error {
			if len(args) > 0 {
				return usagef("unexpected argument %q: choose with -port and -process, and set the pace of -watch with -interval", args[0])
			}
			var forWatch bool
			if flags.Visit(func(f *flag.Flag) { forWatch = forWatch || f.Name == "interval" || f.Name == "count" }); forWatch && !*watch {
				return usagef("-interval and -count are for -watch")
			}
			absent, err := scanner.Check()
			if err != nil {
				return err
			}
			for _, name := range absent {
				fmt.Fprintf(os.Stderr, "rnet conns: no process has the name %q\n", name)
			}
			if *watch {
				return watchConns(inv, &scanner, interval, rounds)
			}
			report, err := scanner.Scan(inv.stop)
			if err != nil {
				return inv.orInterrupted(err)
			}
			if inv.json {
				return printJSON(report)
			}
			return printConns(report)
		}
	},
}

// addTo adds a flag for a list, which may be given more than once.
func addTo[T any](flags *flag.FlagSet, list *[]T, name, usage string, parse func(string) ([]T, error)) {
	flags.Func(name, usage, func(s string) error {
		more, err := parse(s)
		*list = append(*list, more...)
		return err
	})
}

// parsePort also takes :80, as ss does.
func parsePort(s string) (int, error) { return count(1, math.MaxUint16)(strings.TrimPrefix(s, ":")) }

func parseProcess(s string) (string, error) { return settings.Trim(s), nil }

// watchConns ends well at a signal, which is how it is meant to end. Zero rounds have no limit.
func watchConns(inv *invocation, scanner *conns.Scanner, interval time.Duration, rounds int) error {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	last, err := scanner.Scan(inv.stop)
	for round := 0; err == nil && (rounds == 0 || round < rounds); round++ {
		select {
		case <-ticker.C:
		case <-inv.stop.Done():
		}
		var report *conns.Report
		if report, err = scanner.Scan(inv.stop); err == nil {
			report.AddRates(last)
			last, err = report, printRound(inv, report, round)
		}
	}
	if inv.stop.Err() != nil {
		return nil
	}
	return err
}

func printRound(inv *invocation, report *conns.Report, round int) error {
	if inv.json {
		return printJSONLine(report)
	}
	if _, err := fmt.Println(strings.Repeat("\n", min(round, 1)) + report.Time.Format(time.TimeOnly)); err != nil {
		return err
	}
	return printConns(report)
}

func printJSONLine(report *conns.Report) error {
	document, err := text.JSON(report)
	var line bytes.Buffer
	if err == nil {
		err = json.Compact(&line, []byte(document))
	}
	if err == nil {
		_, err = fmt.Println(&line)
	}
	return err
}

func printConns(report *conns.Report) error {
	err := report.Print(os.Stdout)
	for _, gap := range report.Incomplete {
		fmt.Fprintln(os.Stderr, text.Printable(fmt.Sprintf("rnet conns: %s (pid %d) is not shown in full: %s", gap.Name, gap.PID, gap.Why)))
	}
	return err
}
