// Command rnet diagnoses, measures and bridges the transports of package rnet.
//
//	rnet go         build a Go program with rnet beneath package net
//	rnet doctor     find what keeps this host from RDMA, and how to fix it
//	rnet conns      list this host's rnet connections
//	rnet perf       measure latency, throughput and message rate
//	rnet cat        join standard input and output to a connection
//	rnet proxy      carry other programs' TCP connections over rnet
//	rnet selftest   check behaviour on one or two hosts, for a bug report
//	rnet version    print the version
//
// It exits with 0 on success, 1 on failure and 2 on wrong usage.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/doctor"
	"github.com/rsock-go/rnet/cmd/rnet/internal/text"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

// A command is a subcommand.
type command struct {
	name, summary string
	// help is the usage lines and a description.
	help string
	// define adds the command's flags, and returns what runs once they are parsed.
	define func(*flag.FlagSet) action
	// verbatim takes the place of define for a command whose arguments are another program's.
	verbatim func(args []string) error
}

type action func(inv *invocation, args []string) error

var commands = []command{goCommand, doctorCommand, connsCommand, perfCommand, catCommand, proxyCommand, selftestCommand, versionCommand}

// An invocation is what every command is given.
type invocation struct {
	// stop ends at the first signal, and abort at Ctrl-C or a second SIGTERM.
	stop, abort   context.Context
	json, verbose bool
	// log writes events to standard error.
	log *slog.Logger
	out results
}

// results is standard output. It keeps its first error, to fail the command.
type results struct{ err error }

func (r *results) Write(p []byte) (int, error) {
	n, err := os.Stdout.Write(p)
	r.err = cmp.Or(r.err, err)
	return n, err
}

// A usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

var errInterrupted = errors.New("interrupted")

func main() { os.Exit(run(os.Args[1:])) }

func run(args []string) int {
	if len(args) == 0 {
		printOverview(os.Stderr)
		return exitUsage
	}
	name, args := args[0], args[1:]
	switch name {
	case "help", "-h", "-help", "--help":
		if len(args) == 0 || args[0] == "help" {
			printOverview(os.Stdout)
			return 0
		}
		name, args = args[0], []string{"-h"}
	case "-version", "--version":
		name = "version"
	}
	i := slices.IndexFunc(commands, func(c command) bool { return c.name == name })
	if i < 0 {
		fmt.Fprintf(os.Stderr, "rnet: unknown command %q\nRun 'rnet help' for the list.\n", name)
		return exitUsage
	}
	err := commands[i].run(args)
	if err == nil {
		return 0
	}
	fmt.Fprintf(os.Stderr, "rnet %s: %s\n", name, text.Printable(err.Error()))
	if errors.As(err, new(usageError)) {
		fmt.Fprintf(os.Stderr, "Run 'rnet help %s' for usage.\n", name)
		return exitUsage
	}
	return exitFailure
}

func printOverview(w io.Writer) {
	fmt.Fprint(w, "rnet carries streams over RDMA, shared memory or TCP.\n\nUsage: rnet COMMAND [flags] [arguments]\n\n")
	for _, c := range commands {
		fmt.Fprintf(w, "  %-9s %s\n", c.name, c.summary)
	}
	fmt.Fprint(w, `
An ADDRESS is host:port, for the best transport that both ends have, or
rdma://host:port or shm://host:port for that transport alone.
The exit code is 0 on success, 1 on failure and 2 on wrong usage.
Run 'rnet help COMMAND' for its flags.
`)
}

func (c command) run(args []string) error {
	if c.verbatim != nil && asksForHelp(args) {
		_, err := fmt.Println(c.help)
		return err
	} else if c.verbatim != nil {
		return c.verbatim(args)
	}
	inv := new(invocation)
	flags := flag.NewFlagSet(c.name, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.BoolVar(&inv.json, "json", false, "write results and events as JSON")
	if c.name == "cat" || c.name == "proxy" || c.name == "perf" {
		flags.BoolVar(&inv.verbose, "v", false, "log each connection, fallback and refusal")
	}
	act := c.define(flags)
	args, err := parseInterspersed(flags, args)
	if errors.Is(err, flag.ErrHelp) {
		fmt.Printf("%s\n\nFlags:\n", c.help)
		flags.SetOutput(os.Stdout)
		flags.PrintDefaults()
		return nil
	} else if err != nil {
		return usageError{err}
	}

	opts := &slog.HandlerOptions{}
	if inv.verbose {
		opts.Level = slog.LevelDebug
	}
	inv.log = slog.New(slog.NewTextHandler(os.Stderr, opts))
	if inv.json {
		inv.log = slog.New(slog.NewJSONHandler(os.Stderr, opts))
	}
	if inv.verbose {
		rnet.SetLogger(inv.log)
	}
	inv.stop, inv.abort = watchSignals()
	if err = act(inv, args); err != nil && inv.abort.Err() != nil {
		return errInterrupted
	}
	return cmp.Or(err, inv.out.err)
}

// watchSignals lasts as long as the process. A signal after abort kills it.
func watchSignals() (stop, abort context.Context) {
	abort, cancelAbort := context.WithCancelCause(context.Background())
	stop, cancelStop := context.WithCancelCause(abort)
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		if <-signals == syscall.SIGTERM {
			cancelStop(errInterrupted)
			<-signals
		}
		cancelAbort(errInterrupted)
		signal.Stop(signals)
	}()
	return stop, abort
}

// orInterrupted replaces an error that a signal brought about.
func (inv *invocation) orInterrupted(err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(context.Cause(inv.stop), err)
}

func printJSON[T any](value T) error {
	document, err := text.JSON(value)
	if err == nil {
		_, err = os.Stdout.WriteString(document)
	}
	return err
}

var versionCommand = command{
	name: "version", summary: "print the version",
	help: "Usage: rnet version\n\nPrints the version of rnet and of the Go that built it.",
	define: func(*flag.FlagSet) action {
		return func(inv *invocation, args []string) error {
			if len(args) > 0 {
				return usagef("unexpected argument %q", args[0])
			}
			s := doctor.ThisSystem()
			if inv.json {
				return printJSON(s)
			}
			_, err := fmt.Println("rnet", s.Version, s.Go, s.Platform)
			return err
		}
	},
}
