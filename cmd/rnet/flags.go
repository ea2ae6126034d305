package main

import (
	"cmp"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/internal/leaf/settings"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

// parseInterspersed takes flags before and after arguments, up to "--".
func parseInterspersed(flags *flag.FlagSet, args []string) (positional []string, err error) {
	for {
		if err := flags.Parse(args); err != nil {
			return nil, err
		}
		rest := flags.Args()
		if taken := len(args) - len(rest); len(rest) == 0 || taken > 0 && args[taken-1] == "--" {
			return append(positional, rest...), nil
		}
		positional, args = append(positional, rest[0]), rest[1:]
	}
}

// parseAddresses wants from least to most of them.
func parseAddresses(args []string, least, most int) ([]endpoint.Address, error) {
	if len(args) < least {
		return nil, usagef("an address is missing")
	}
	if len(args) > most {
		return nil, usagef("unexpected argument %q", args[most])
	}
	addrs := make([]endpoint.Address, len(args))
	for i, arg := range args {
		var err error
		if addrs[i], err = endpoint.Parse(arg); err != nil {
			return nil, usageError{err}
		}
	}
	return addrs, nil
}

// define adds a flag that parse reads and checks. Its default, if any, is
// spelled as a user would.
func define[T any](flags *flag.FlagSet, target *T, name, initial, usage string, parse func(string) (T, error)) {
	set := func(s string) (err error) {
		*target, err = parse(s)
		return err
	}
	if initial != "" {
		if err := set(initial); err != nil {
			panic(err)
		}
	}
	flags.Func(name, usage, set)
	flags.Lookup(name).DefValue = initial
}

func within[T cmp.Ordered](least, most T, parse func(string) (T, error)) func(string) (T, error) {
	return func(s string) (T, error) {
		v, err := parse(s)
		if err == nil && (v < least || v > most) {
			err = fmt.Errorf("must be from %v to %v", least, most)
		}
		return v, err
	}
}

func count(least, most int) func(string) (int, error) { return within(least, most, settings.Count) }

func duration(least time.Duration) func(string) (time.Duration, error) {
	return within(least, 24*time.Hour, settings.Duration)
}

func size(most int) func(string) (int, error) {
	return func(s string) (int, error) {
		n, err := settings.Size(s)
		if n > int64(most) {
			return 0, fmt.Errorf("must be from 1 B to %s", units.ExactBytes(most))
		}
		return int(n), err
	}
}

func deviceName(s string) (string, error) { return settings.Trim(s), nil }

func parsePrefix(s string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(s); err == nil {
		return addr.Unmap().Prefix(addr.Unmap().BitLen())
	}
	prefix, err := netip.ParsePrefix(s)
	if err != nil {
		return prefix, fmt.Errorf("%q is not an IP address or a subnet such as 10.1.0.0/16", s)
	}
	return prefix, nil
}

var parseTransport = settings.OneOf(rnet.RDMA, rnet.SHM, rnet.TCP)

func pathFlags(flags *flag.FlagSet) *endpoint.Options {
	opts := new(endpoint.Options)
	define(flags, &opts.Device, "device", "", "use only the RDMA device of this `name`", deviceName)
	define(flags, &opts.Port, "device-port", "", "use only this `port` of the device", count(1, 255))
	define(flags, &opts.DialTimeout, "timeout", "10s", "give up connecting, or waiting for a test to start, after this `duration`", duration(time.Millisecond))
	return opts
}

func transportsFlag(flags *flag.FlagSet, opts *endpoint.Options) {
	define(flags, &opts.Transports, "transports", "", "allow only this `list` of rdma, shm and tcp", settings.Words(parseTransport))
}

var errAllowOnClient = usagef("-allow is for the server")

func allowFlag(flags *flag.FlagSet, opts *endpoint.Options) {
	define(flags, &opts.Allow, "allow", "", "when listening, admit only this `list` of addresses and subnets", settings.Words(parsePrefix))
}

// announce tells the user, or a script, which port a listener got.
func (inv *invocation) announce(network string, ln net.Listener) {
	inv.log.Info("listening", "address", endpoint.Address{Network: network, HostPort: ln.Addr().String()}.String())
}
