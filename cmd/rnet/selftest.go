package main

import (
	"errors"
	"flag"
	"fmt"
	"strings"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/doctor"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/cmd/rnet/internal/selftest"
	"github.com/rsock-go/rnet/ibv/rdmacore"
	"github.com/rsock-go/rnet/internal/leaf/units"
	"github.com/rsock-go/rnet/rsock"
)

var selftestCommand = command{
	name: "selftest", summary: "check behaviour on one or two hosts, for a bug report",
	help: `Usage: rnet selftest [flags]                      on one host
       rnet selftest -listen [flags] HOST:PORT    on the first of two
       rnet selftest [flags] HOST:PORT            on the second

Prints a report to paste in a bug: versions, doctor's findings, checks of
behaviour with and without a shared receive queue, and a few figures. The report
holds the hosts' RDMA addresses, and the server gives its part to any client
that -allow admits.`,
	define: func(flags *flag.FlagSet) action {
		opts := pathFlags(flags)
		allowFlag(flags, opts)
		listen := flags.Bool("listen", false, "be the server, until Ctrl-C")
		var cfg selftest.Config
		define(flags, &cfg.Transport, "transport", "rdma", "the `transport` to test: rdma, shm or tcp", parseTransport)
		define(flags, &cfg.Bytes, "bytes", "64M", "the `size` of the hashed transfer", size(1<<30))
		define(flags, &cfg.Conns, "conns", "32", "open this `number` of connections at once", count(1, 1000))
		define(flags, &cfg.Duration, "time", "1s", "the `duration` of each figure", duration(time.Millisecond))

		return func(inv *invocation, args []string) error {
			least := 0
			if *listen {
				least = 1
			}
			addrs, err := parseAddresses(args, least, 1)
			if err != nil {
				return err
			}
			if len(args) > 0 && strings.Contains(args[0], "://") {
				return usagef("give HOST:PORT, and choose with -transport")
			}
			if !*listen && opts.Allow != nil {
				return errAllowOnClient
			}
			opts.Log = inv.log
			cfg.Options, cfg.Host = *opts, doctor.Examine(inv.stop)
			// Without the libraries, listening or connecting fails and says why.
			if provider, err := rdmacore.New(); err == nil && cfg.Transport == rnet.RDMA {
				if cfg.NoSRQ, err = rsock.NewStack(provider, rsock.StackConfig{NoSRQ: true}); err != nil {
					return err
				}
				defer cfg.NoSRQ.Close()
			}
			if !*listen {
				return inv.orInterrupted(runSelftest(inv, &cfg, addrs))
			}
			server, ln, err := cfg.Listen(inv.stop, addrs[0].HostPort, inv.log)
			if err != nil {
				return inv.orInterrupted(err)
			}
			inv.announce("tcp", ln) // the client takes a bare HOST:PORT
			return server.Serve(inv.stop, ln)
		}
	},
}

func runSelftest(inv *invocation, cfg *selftest.Config, addrs []endpoint.Address) error {
	done := func(selftest.Check) {}
	if !inv.json {
		fmt.Fprintln(&inv.out, "== This host")
		cfg.Host.Print(&inv.out, "")
		fmt.Fprintf(&inv.out, "\n== Checks on %v: %s hashed, %d connections\n", cfg.Transport, units.ExactBytes(cfg.Bytes), cfg.Conns)
		done = func(c selftest.Check) { fmt.Fprintln(&inv.out, c) }
	}
	var report *selftest.Report
	if len(addrs) == 0 {
		report = cfg.Alone(inv.stop, done)
	} else {
		report = cfg.Against(inv.stop, addrs[0].HostPort, done)
	}
	if !inv.json {
		report.PrintSummary(&inv.out)
	} else if err := printJSON(report); err != nil {
		return err
	}
	switch {
	case report.Passed:
		return nil
	case cfg.Transport == rnet.RDMA && !cfg.Host.Works("rdma"):
		return errors.New("RDMA does not work on this host: see the fixes in the report, or try -transport shm")
	}
	return errors.New("a check failed")
}
