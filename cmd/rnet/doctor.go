package main

import (
	"errors"
	"flag"
	"fmt"

	"github.com/rsock-go/rnet/cmd/rnet/internal/doctor"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

var doctorCommand = command{
	name: "doctor", summary: "find what keeps this host from RDMA, and how to fix it",
	help: `Usage: rnet doctor [flags] [ADDRESS]

Checks libraries, kernel modules, devices, ports, addresses, access and memlock,
and makes a transfer over each transport. Each problem comes with its fix.
It exits with 0 if RDMA works. On a host that is not meant to have an adapter,
use -require shm.

With an ADDRESS it also dials, and says which transport that gets and why not a
better one. If the server is on this host, but in another network namespace, behind
a NAT or under another user, it says so and how to get shm. It then exits with 0
if the dial connects.`,
	define: func(flags *flag.FlagSet) action {
		opts := pathFlags(flags)
		transportsFlag(flags, opts)
		var required string
		define(flags, &required, "require", "", "fail unless this `transport` works, or the dial gets it: rdma, shm or tcp", settings.OneOf("rdma", "shm", "tcp"))

		return func(inv *invocation, args []string) error {
			addrs, err := parseAddresses(args, 0, 1)
			if err != nil {
				return err
			}
			if len(addrs) == 0 && (opts.Device != "" || opts.Port != 0 || opts.Transports != nil) {
				return usagef("-device, -device-port and -transports apply to a dial: give an address")
			}
			report := doctor.Examine(inv.stop)
			if len(addrs) > 0 {
				report.CheckDial(inv.stop, addrs[0], *opts)
			}
			if inv.stop.Err() != nil {
				return errInterrupted
			}
			if !inv.json {
				report.Print(&inv.out, "")
			} else if err := printJSON(report); err != nil {
				return err
			}
			return verdict(report, required)
		}
	},
}

func verdict(report *doctor.Report, required string) error {
	if malformed := report.Malformed(); malformed != "" {
		return fmt.Errorf("programs cannot dial or listen on network tcp: %s", malformed)
	}
	switch dial := report.Dial; {
	case dial != nil && dial.Transport == "":
		return errors.New(dial.Why)
	case dial != nil && required != "" && dial.Transport != required:
		return fmt.Errorf("%s gets %s, not %s", dial.Address, dial.Transport, required)
	case dial != nil:
		return nil
	case required != "" && !report.Works(required):
		return fmt.Errorf("%s does not work on this host", required)
	case required != "" || report.Works("rdma"):
		return nil
	case report.Works("shm") && report.Works("tcp"):
		return errors.New("RDMA does not work on this host. Programs still run, on shm and TCP: -require shm accepts that")
	}
	return errors.New("RDMA does not work on this host")
}
